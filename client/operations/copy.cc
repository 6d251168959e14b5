// Between projects, a copy is a save whose shards fetch from a load. One rank saves everything. If
// the source holds state that differs by rank, a thread stands in for each other rank and saves
// just that.
#include "client/operations/copy.h"

#include <algorithm>
#include <future>

#include "common/bytes.h"
#include "common/limits.h"
#include "common/mutex.h"
#include "common/names.h"
#include "common/status.h"
#include "shardkeep/admin.h"

namespace shardkeep {
namespace {

constexpr int kMaxStandIns = 1024;

bool DiffersByRank(const StoredEntry& stored) { return stored.owner || stored.replicas_differ; }

// Lets a save's threads take turns at one open checkpoint.
class Relay {
 public:
  Relay(Checkpoint& source, absl::Duration timeout) : source_(source), call_{.timeout = timeout} {}

  SaveEntry Describe(const StoredEntry& stored) {
    SaveEntry copy{stored.entry, {}};
    // The same boxes are cut into the same pieces, so the server reads each once.
    std::vector<StoredShard> shards = stored.shards;
    if (shards.empty() || DiffersByRank(stored)) shards = {{Box::Whole(stored.entry.shape)}};
    for (const StoredShard& shard : shards) {
      auto fetch = [this, &stored, origin = shard.box.offsets](Box region, MutableBytes bytes) {
        for (size_t d = 0; d < origin.size(); ++d) region.offsets[d] += origin[d];
        return Load(stored.entry, region, bytes);
      };
      copy.shards.push_back({.box = shard.box, .fetch = std::move(fetch)});
    }
    return copy;
  }

 private:
  absl::Status Load(const Entry& entry, const Box& box, MutableBytes bytes) {
    const LoadTarget target{entry.key, entry.dtype, entry.shape, box, bytes.data()};
    const MutexLock lock(mu_);
    return source_.Load({&target, 1}, call_).status();
  }

  Mutex mu_;
  Checkpoint& source_;
  const CallOptions call_;
};

absl::StatusOr<SaveResult> CopyRank(const Client& client, const CheckpointInfo& source,
                                    std::string_view destination, const SaveOptions& options) {
  const bool is_first = options.member.rank == 0;
  auto opened = client.Open(
      source.name,
      {.member = options.member, .call = {.timeout = options.call.timeout}, .shards = is_first});
  if (opened.ok() && (*opened)->info().version != source.version) {
    opened = Error(absl::StatusCode::kAborted, "{} was overwritten meanwhile", source.name);
  }
  if (!opened.ok()) {
    client.AbandonSave(destination, Message(opened.status()), options).IgnoreError();
    return opened.status();
  }
  Relay relay(**opened, options.call.timeout);
  std::vector<SaveEntry> state;
  for (const StoredEntry& stored : (*opened)->entries()) {
    if (is_first || DiffersByRank(stored)) state.push_back(relay.Describe(stored));
  }
  return client.Save(destination, state, options);
}

absl::StatusOr<CheckpointInfo> CopyBetweenProjects(const Client& client, std::string_view source,
                                                   std::string_view destination, bool overwrite,
                                                   const CallOptions& call,
                                                   const Progress& progress) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> whole, client.Open(source, {.call = call}));
  const CheckpointInfo& info = whole->info();
  const int world_size = std::ranges::any_of(whole->entries(), DiffersByRank) ? info.world_size : 1;
  RETURN_IF_ERROR(CheckLimit("ranks with state of their own, for a copy between projects",
                             world_size, kMaxStandIns));
  SaveOptions options{
      .member = {.job = fmt::format("cp-{:x}", RandomId()), .world_size = world_size},
      .call = {.timeout = call.timeout},
      .overwrite = overwrite,
      .step = info.step,
      .labels = info.labels};

  // The ranks share one outcome, so the first speaks for all. Destroying these waits for them.
  std::vector<std::future<absl::StatusOr<SaveResult>>> others;
  for (options.member.rank = 1; options.member.rank < world_size; ++options.member.rank) {
    others.push_back(std::async(std::launch::async, CopyRank, client, info, destination, options));
  }
  options.member.rank = 0;
  options.call = WithProgress(call, progress, info.logical_bytes);
  ASSIGN_OR_RETURN(SaveResult saved, CopyRank(client, info, destination, options));
  return std::move(saved.checkpoint);
}

}  // namespace

absl::StatusOr<CheckpointInfo> Copy(const Client& client, std::string_view source,
                                    std::string_view destination, bool overwrite,
                                    const CallOptions& call, const Progress& progress) {
  RETURN_IF_ERROR(CheckpointName::ParseExact(destination).status());
  if (ProjectOf(source) == ProjectOf(destination)) {
    return Admin(client).Copy(source, destination, overwrite, call);
  }
  return CopyBetweenProjects(client, source, destination, overwrite, call, progress);
}

}  // namespace shardkeep
