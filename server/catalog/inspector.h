// Finds out which pieces of a pack are damaged, and records it so that no save reuses them.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>

#include "common/limits.h"
#include "common/lru_cache.h"
#include "server/base/metrics.h"
#include "server/base/pace.h"
#include "server/catalog/ledger.h"

namespace shardkeep::server {

struct Findings {
  PieceSets damaged;
  // Where those pieces start. Empty if the pack could not be read at all.
  std::set<int64_t> damaged_offsets = {};
  int64_t read_bytes = 0;
};

// Thread-safe.
class Inspector {
 public:
  Inspector(BlobStore& blobs, const Catalog& catalog, Ledger& ledger, Metrics& metrics)
      : blobs_(blobs), catalog_(catalog), ledger_(ledger), metrics_(metrics) {}

  // Reads those of a pack's pieces from the disk. Gives nothing if the pack has been condemned.
  absl::StatusOr<std::optional<Findings>> Inspect(const v1::PackRecord& pack,
                                                  const PieceSets& pieces, const Pace& pace);

  // The same for all its live pieces. Does nothing for a pack that the catalog does not know.
  absl::Status InspectLive(PackId pack, const Pace& pace = FullSpeed);

  // The same, if the pack is that project's, for a reader that failed on the piece at
  // `offset_bytes` or on the whole pack. Readers that meet the same damage share one inspection.
  absl::Status InspectReported(std::string_view project, PackId pack,
                               std::optional<int64_t> offset_bytes);

  // Inspects those of the packs with these origins' pieces that are missing or have the wrong size.
  absl::Status Glance(std::span<const PackId> origins);

  // What is found of manifests is kept only in memory, since no save can reuse a damaged one.
  void NoteManifest(ManifestId id, bool damaged);
  // Leaves out those that have been collected since.
  absl::StatusOr<int64_t> CountDamagedManifests();

 private:
  absl::StatusOr<Findings> Read(const v1::PackRecord& pack, const PieceSets& pieces,
                                const Pace& pace);

  absl::Status Record(const v1::PackRecord& pack, const PieceSets& inspected,
                      const PieceSets& damaged);
  absl::Status GlanceAt(PackId home);

  BlobStore& blobs_;
  const Catalog& catalog_;
  Ledger& ledger_;
  Metrics& metrics_;
  // What reports led to, until the pack is next inspected for another reason.
  LruCache<PackId, Findings> reported_{4 * kMiB};
  Mutex mu_;
  std::set<ManifestId> damaged_manifests_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
