// Between projects, a copy is a save whose shards fetch from a load. One rank saves everything. If
// the source holds state that differs by rank, a thread stands in for each other rank and saves
// just that.
#include "client/operations/copy.h"

#include <algorithm>
#include <deque>
#include <future>

#include "client/formats/windows.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "common/mutex.h"
#include "common/names.h"
#include "common/status.h"
#include "common/strided.h"
#include "shardkeep/admin.h"

namespace shardkeep {
namespace {

constexpr int kMaxStandIns = 1024;
// More than a save's threads can be in the middle of.
constexpr size_t kBatchesHeld = 12;

bool DiffersByRank(const StoredEntry& stored) { return stored.owner || stored.replicas_differ; }

// Lets a save's threads take turns at one open checkpoint. A save goes through its shards in order,
// so small ones are loaded many at a time, ahead of being asked for.
class Relay {
 public:
  Relay(Checkpoint& source, absl::Duration timeout) : source_(source), call_{.timeout = timeout} {}

  SaveEntry Describe(const StoredEntry& stored) {
    SaveEntry copy{stored.entry, {}};
    // The same boxes are cut into the same pieces, so the server reads each once.
    std::vector<StoredShard> shards = stored.shards;
    if (shards.empty() || DiffersByRank(stored)) shards = {{Box::Whole(stored.entry.shape)}};
    for (const StoredShard& shard : shards) {
      const Slice slice{&stored, shard.box, stored.entry.dtype};
      const bool is_small = slice.bytes() <= kPieceBytes / 2 && stored.entry.tied_to.empty();
      copy.shards.push_back({.box = shard.box, .fetch = is_small ? Batched(slice) : Alone(slice)});
    }
    return copy;
  }

 private:
  struct Batch {
    std::vector<Slice> slices;
    int64_t size_bytes = 0;
    std::vector<std::byte> loaded;
  };

  static LoadTarget TargetFor(const Slice& slice, std::byte* place) {
    return {slice.stored->entry.key, slice.dtype, slice.stored->entry.shape, slice.box, place};
  }

  Fetch Alone(const Slice& slice) {
    return [this, slice](const Box& region, MutableBytes bytes) {
      LoadTarget target = TargetFor(slice, bytes.data());
      for (size_t d = 0; d < region.ndim(); ++d) target.box.offsets[d] += region.offsets[d];
      target.box.sizes = region.sizes;
      const MutexLock lock(mu_);
      return source_.Load({&target, 1}, call_).status();
    };
  }

  Fetch Batched(const Slice& slice) {
    if (batches_.empty() || batches_.back().size_bytes + slice.bytes() > kPieceBytes) {
      batches_.emplace_back();
    }
    Batch& batch = batches_.back();
    batch.slices.push_back(slice);
    const int64_t offset_bytes = std::exchange(batch.size_bytes, batch.size_bytes + slice.bytes());
    const Strides strides(slice.box.sizes, ElementBytes(slice.dtype));
    return [this, &batch, offset_bytes, strides](const Box& region, MutableBytes bytes) {
      const MutexLock lock(mu_);
      if (batch.loaded.empty()) RETURN_IF_ERROR(Load(batch));
      strides.Gather(batch.loaded.data() + offset_bytes, region, bytes.data());
      return absl::OkStatus();
    };
  }

  absl::Status Load(Batch& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (held_.size() == kBatchesHeld) {
      held_.front()->loaded = std::vector<std::byte>();
      held_.pop_front();
    }
    std::vector<std::byte> bytes(batch.size_bytes);
    std::vector<LoadTarget> targets;
    std::byte* place = bytes.data();
    for (const Slice& slice : batch.slices) {
      if (!slice.box.empty()) targets.push_back(TargetFor(slice, place));
      place += slice.bytes();
    }
    RETURN_IF_ERROR(source_.Load(targets, call_).status());
    batch.loaded = std::move(bytes);
    held_.push_back(&batch);
    return absl::OkStatus();
  }

  Mutex mu_;
  Checkpoint& source_;
  const CallOptions call_;
  std::deque<Batch> batches_;
  std::deque<Batch*> held_ ABSL_GUARDED_BY(mu_);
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
