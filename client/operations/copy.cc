// Between projects or servers, a copy is a save whose shards fetch from a load. One rank saves
// everything, unless the source holds state that differs by rank. Then a thread stands in for each
// rank and lists the keys that it held, and the lowest holder of a tensor saves all of it.
#include "client/operations/copy.h"

#include <algorithm>
#include <deque>
#include <future>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "client/formats/portions.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "common/mutex.h"
#include "common/names.h"
#include "common/status.h"
#include "common/strided.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal {
namespace {

constexpr int kMaxStandIns = 1024;
// More than a save's threads can be in the middle of.
constexpr size_t kBatchesHeld = 12;

bool DiffersByRank(const StoredEntry& stored) { return stored.owner || stored.replicas_differ; }

// Values under keys of their own are kept apart too, where that does not cost the whole copy.
int StandIns(const Checkpoint& source) {
  const int world_size = source.info().world_size;
  const auto needs_them = [&](const StoredEntry& stored) {
    return DiffersByRank(stored) ||
           (stored.holder && stored.entry.kind == EntryKind::kValue && world_size <= kMaxStandIns);
  };
  return std::ranges::any_of(source.entries(), needs_them) ? world_size : 1;
}

// A tie needs one rank to save both of its tensors.
void DropSplitTies(std::vector<SaveEntry>& state) {
  absl::flat_hash_set<std::string_view> saved;
  for (const SaveEntry& it : state) {
    if (!it.shards.empty()) saved.insert(it.entry.key);
  }
  for (SaveEntry& it : state) {
    if (it.shards.empty() || !saved.contains(it.entry.tied_to)) it.entry.tied_to.clear();
  }
}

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

// The source as a lone reader sees it: with shards, and with each key's lowest holder.
struct Original {
  CheckpointInfo info;
  absl::flat_hash_map<std::string_view, const StoredEntry*> entries = {};
};

absl::StatusOr<SaveResult> CopyRank(const Client& from, const Original& original, const Client& to,
                                    std::string_view destination, const SaveOptions& options) {
  const CheckpointInfo& source = original.info;
  auto opened =
      from.Open(source.name, {.member = options.member, .call = {.timeout = options.call.timeout}});
  if (opened.ok() && (*opened)->info().version != source.version) {
    opened = Error(absl::StatusCode::kAborted, "{} was overwritten meanwhile", source.name);
  }
  if (!opened.ok()) {
    to.AbandonSave(destination, Message(opened.status()), options).IgnoreError();
    return opened.status();
  }
  Relay relay(**opened, options.call.timeout);
  std::vector<SaveEntry> state;
  const int rank = options.member.rank;
  const bool alone = options.member.world_size == 1;
  for (const StoredEntry& own : (*opened)->entries()) {
    if (!alone && own.holder.value_or(rank) != rank) continue;
    const StoredEntry& whole = *original.entries.at(own.entry.key);
    if (DiffersByRank(own) || own.entry.kind == EntryKind::kValue) {
      state.push_back(relay.Describe(own));
    } else if (alone || whole.holder.value_or(0) == rank) {
      state.push_back(relay.Describe(whole));
    } else if (own.entry.kind == EntryKind::kTensor) {
      state.push_back({own.entry, {}});
    }
  }
  DropSplitTies(state);
  return to.Save(destination, state, options);
}

}  // namespace

absl::StatusOr<CheckpointInfo> CopyBetween(const Client& from, std::string_view source,
                                           const Client& to, std::string_view destination,
                                           bool overwrite, const CallOptions& call,
                                           const Progress& progress) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> whole,
                   from.Open(source, {.call = call, .shards = true}));
  const CheckpointInfo& info = whole->info();
  Original original{info};
  for (const StoredEntry& stored : whole->entries()) original.entries[stored.entry.key] = &stored;
  const int world_size = StandIns(*whole);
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
    others.push_back(std::async(std::launch::async, CopyRank, from, std::cref(original), to,
                                destination, options));
  }
  options.member.rank = 0;
  options.call = WithProgress(call, progress, info.logical_bytes);
  ASSIGN_OR_RETURN(SaveResult saved, CopyRank(from, original, to, destination, options));
  return std::move(saved.checkpoint);
}

absl::StatusOr<CheckpointInfo> Copy(const Client& client, std::string_view source,
                                    std::string_view destination, bool overwrite,
                                    const CallOptions& call, const Progress& progress) {
  RETURN_IF_ERROR(CheckpointName::ParseExact(destination).status());
  if (ProjectOf(source) == ProjectOf(destination)) {
    return Admin(client).Copy(source, destination, overwrite, call);
  }
  return CopyBetween(client, source, client, destination, overwrite, call, progress);
}

}  // namespace shardkeep::internal
