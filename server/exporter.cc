#include "server/exporter.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <cmath>

#include "common/descriptors.h"
#include "common/status.h"
#include "common/text.h"
#include "server/cluster/roster.h"
#include "server/rpc/roles.h"
#include "server/store/store.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep::server {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;

// One scrape's answer. Each Add goes to the family that was begun last.
class Scrape {
 public:
  Scrape& Begin(const std::string& name, MetricType type, const std::string& help) {
    families_.push_back({"shardkeep_" + name, help, type});
    return *this;
  }
  Scrape& Add(double value, std::vector<ClientMetric::Label> labels = {}) {
    ClientMetric& metric = Next(std::move(labels));
    metric.counter.value = metric.gauge.value = value;
    return *this;
  }
  Scrape& Add(const Histogram& histogram, const std::string& phase) {
    ClientMetric::Histogram& out = Next({{"phase", phase}}).histogram;
    out.sample_sum = histogram.sum_us / 1e6;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      out.sample_count += histogram.counts[i];
      const bool bounded = i < Histogram::kBoundsSeconds.size();
      out.bucket.push_back({out.sample_count, bounded ? Histogram::kBoundsSeconds[i] : INFINITY});
    }
    return *this;
  }
  void Total(const std::string& name, double value, const std::string& help) {
    Begin(name + "_total", MetricType::Counter, help).Add(value);
  }
  void Gauge(const std::string& name, double value, const std::string& help) {
    Begin(name, MetricType::Gauge, help).Add(value);
  }

  std::vector<prometheus::MetricFamily> Finish() && { return std::move(families_); }

 private:
  ClientMetric& Next(std::vector<ClientMetric::Label> labels) {
    ClientMetric& metric = families_.back().metric.emplace_back();
    metric.label = std::move(labels);
    return metric;
  }

  std::vector<prometheus::MetricFamily> families_;
};

void AddActivity(const Metrics& counted, Scrape& scrape) {
  scrape.Total("received_bytes", counted.received_bytes, "Bytes of pieces taken from clients.");
  scrape.Total("sent_bytes", counted.sent_bytes, "Bytes of pieces sent to clients.");
  scrape.Total("window_bytes", counted.window_bytes, "Received bytes that came by shared memory.");
  scrape.Total("lent_packs", counted.lent_packs, "Packs lent to clients on this host to read.");
  scrape.Total("direct_calls", counted.direct_calls, "Streams of pieces on the direct channel.");
  scrape.Total("refused_deltas", counted.refused_deltas,
               "Deltas whose pieces had to be sent whole.");
  scrape.Total("delta_reads", counted.delta_reads, "Reads by clients that held an older version.");
  scrape.Total("deltas_formed", counted.deltas_formed, "Those that found no other reader's delta.");
  scrape.Total("reused_bytes", counted.reused_bytes, "Bytes that saves did not have to send.");
  scrape.Total("collected_bytes", counted.collected_bytes, "Bytes that collection freed.");
  scrape.Total("compacted_bytes", counted.compacted_bytes, "Live bytes that compaction rewrote.");
  scrape.Total("verified_bytes", counted.verified_bytes, "Bytes read to look for damage.");
  scrape.Total("loads", counted.loads_opened, "Checkpoints opened, once for each rank.");
  scrape.Total("refused_calls", counted.refused_calls, "Calls without the token or right needed.");
  scrape.Total("object_store_requests", counted.object_store_requests,
               "Attempts, retries included.");
  scrape.Total("object_store_retries", counted.object_store_retries,
               "Attempts that were repeated.");
  scrape.Total("object_store_failures", counted.object_store_failures,
               "Requests that were given up.");
  scrape
      .Begin("disk_cache_lookups_total", MetricType::Counter,
             "Blocks fetched from the bucket, and reads that fetched none.")
      .Add(counted.disk_cache_hits, {{"outcome", "hit"}})
      .Add(counted.disk_cache_misses, {{"outcome", "miss"}});
  scrape.Begin("saves_total", MetricType::Counter, "Saves that have ended.")
      .Add(counted.saves_committed, {{"outcome", "committed"}})
      .Add(counted.saves_failed, {{"outcome", "failed"}});
  scrape.Begin("plan_cache_lookups_total", MetricType::Counter, "Plans offered by fingerprint.")
      .Add(counted.plan_cache_hits, {{"outcome", "hit"}})
      .Add(counted.plan_cache_misses, {{"outcome", "miss"}});
  scrape.Begin("save_seconds", MetricType::Histogram, "Time in each phase of a save.")
      .Add(counted.save_join, "join")
      .Add(counted.save_plan, "plan")
      .Add(counted.save_write, "write")
      .Add(counted.save_commit, "commit");
  scrape.Begin("load_seconds", MetricType::Histogram, "A rank's time to open, and to finish.")
      .Add(counted.load_open, "open")
      .Add(counted.load_whole, "whole");
}

void AddDescriptors(const Roles& roles, Scrape& scrape) {
  scrape.Gauge("open_descriptors", CountOpenDescriptors(), "Connections and open files.");
  scrape.Gauge("descriptor_limit", DescriptorLimit(), "The most that it may have.");
  scrape.Total("refused_connections", *roles.refused_connections,
               "Connections closed at once for lack of descriptors.");
}

absl::Status AddDisk(BlobStore& blobs, Scrape& scrape) {
  ASSIGN_OR_RETURN(const Space space, blobs.GetSpace());
  scrape.Gauge("capacity_bytes", space.capacity_bytes, "The size of the disk.");
  scrape.Gauge("free_bytes", space.free_bytes, "Free space on the disk.");
  return absl::OkStatus();
}

absl::Status AddCatalog(Store& store, Roster& roster, Scrape& scrape) {
  const absl::StatusOr<std::vector<std::string>> serving = roster.Serving();
  scrape.Gauge("data_servers", serving.ok() ? serving->size() : 0, "Servers that move pieces.");
  scrape.Gauge("read_only", store.ledger.Health().ok() ? 0 : 1, "1 if it has stopped writing.");
  scrape.Gauge("open_saves", store.saves.Open().size(), "Saves in progress.");
  scrape.Gauge("open_loads", store.loads.Describe().size(), "Loads in progress.");
  scrape.Gauge("followers", store.followers.size(), "Calls that are waiting for a commit.");
  ASSIGN_OR_RETURN(const int64_t damaged_manifests, store.inspector.CountDamagedManifests());
  scrape.Gauge("damaged_manifests", damaged_manifests, "Found since the start, and still held.");
  ASSIGN_OR_RETURN(const v1::AppliedRow totals, store.catalog.Applied());
  scrape.Gauge("checkpoints", totals.checkpoints(), "Checkpoints held.");
  scrape.Gauge("logical_bytes", totals.logical_bytes(), "Their logical sizes together.");
  scrape.Gauge("pack_bytes", totals.pack_bytes(), "The size of the packs.");
  scrape.Gauge("damaged_pieces", totals.damaged_pieces(), "Pieces known to be damaged.");

  scrape.Begin("run_seconds_since_commit", MetricType::Gauge, "The age of each run's latest.");
  return store.catalog.ForEachRun("", [&](std::string_view run, uint64_t) {
    if (const auto latest = store.catalog.Latest(run); latest.ok() && *latest) {
      const absl::Time committed = absl::FromUnixMicros((*latest)->commit_time_us());
      scrape.Add(absl::ToDoubleSeconds(store.clock.Wall() - committed),
                 {{"run", std::string(run)}});
    }
    return true;
  });
}

class Figures final : public prometheus::Collectable {
 public:
  explicit Figures(const Roles& roles) : roles_(roles) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Scrape scrape;
    AddActivity(roles_.metrics, scrape);
    AddDescriptors(roles_, scrape);
    absl::Status whole = AddDisk(roles_.blobs, scrape);
    if (roles_.store != nullptr) whole.Update(AddCatalog(*roles_.store, *roles_.roster, scrape));
    scrape.Gauge("scrape_error", whole.ok() ? 0 : 1,
                 "1 if the disk or the catalog did not answer.");
    return std::move(scrape).Finish();
  }

 private:
  const Roles& roles_;
};

// A path answers 404 until something is registered there.
class NoFigures final : public prometheus::Collectable {
 public:
  std::vector<prometheus::MetricFamily> Collect() const override { return {}; }
};

class HttpExporter final : public Exporter {
 public:
  explicit HttpExporter(const std::string& address) : exposer_(address) {
    exposer_.RegisterCollectable(nothing_);
  }

  void AnnounceReady() override {
    if (!ready_.test_and_set()) exposer_.RegisterCollectable(nothing_, "/ready");
  }

  void Serve(const Roles& roles) override {
    figures_ = std::make_shared<Figures>(roles);
    exposer_.RegisterCollectable(figures_);
  }

  int port() const override { return exposer_.GetListeningPorts().at(0); }

 private:
  const std::shared_ptr<NoFigures> nothing_ = std::make_shared<NoFigures>();
  std::atomic_flag ready_;
  std::shared_ptr<Figures> figures_;
  prometheus::Exposer exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Bind(const std::string& address) {
  const absl::Status unusable = InvalidArgument(
      "cannot serve metrics on {}: it must be a free IP:PORT of this host", Quote(address));
  // The library takes a list, and a port alone means every interface.
  if (address.find(':') == std::string::npos || address.find(',') != std::string::npos) {
    return unusable;
  }
  try {
    return std::make_unique<HttpExporter>(address);
  } catch (const std::runtime_error&) {
    return unusable;
  }
}

}  // namespace shardkeep::server
