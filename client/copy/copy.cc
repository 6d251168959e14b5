// Between projects or servers, a copy is a save whose shards fetch from a load. One rank saves
// everything, unless the source holds state that differs by rank. Then a thread stands in for each
// rank and lists the keys that it held, and the lowest holder of a tensor saves all of it.
#include "client/copy/copy.h"

#include <algorithm>
#include <future>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "client/copy/relay.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal {
namespace {

constexpr int kMaxStandIns = 1024;
// Of all the stand-ins together. A batch costs two round trips, which may be long ones.
constexpr int64_t kRelayBatchBytes = 32 * kMiB;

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

SaveEntry Relayed(const StoredEntry& stored, Relay& relay) {
  // The same boxes are cut into the same pieces, so the server reads each once.
  std::vector<StoredShard> shards = stored.shards;
  if (shards.empty() || DiffersByRank(stored)) shards = {{Box::Whole(stored.entry.shape)}};
  SaveEntry copy{stored.entry, {}};
  for (const StoredShard& shard : shards) copy.shards.push_back(relay.Describe(stored, shard.box));
  return copy;
}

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
  if (opened.ok() && (*opened)->info().content_id != source.content_id) {
    opened = Error(absl::StatusCode::kAborted, "{} was overwritten meanwhile", source.name);
  }
  if (!opened.ok()) {
    to.AbandonSave(destination, Message(opened.status()), options).IgnoreError();
    return opened.status();
  }
  Relay relay(**opened, std::max(kPieceBytes, kRelayBatchBytes / options.member.world_size),
              options.call.timeout);
  std::vector<SaveEntry> state;
  const int rank = options.member.rank;
  const bool alone = options.member.world_size == 1;
  for (const StoredEntry& own : (*opened)->entries()) {
    if (!alone && own.holder.value_or(rank) != rank) continue;
    const StoredEntry& whole = *original.entries.at(own.entry.key);
    if (DiffersByRank(own) || own.entry.kind == EntryKind::kValue) {
      state.push_back(Relayed(own, relay));
    } else if (alone || whole.holder.value_or(0) == rank) {
      state.push_back(Relayed(whole, relay));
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
                                           const CopyOptions& copy) {
  const CallOptions& call = copy.call;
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
      .overwrite = copy.overwrite,
      .step = info.step,
      .labels = info.labels,
      .compress = copy.compress,
      .parent = info.parent,
      .content_id = info.content_id,
      .fills_gap = copy.fills_gap};
  if (copy.moves_parent && !info.parent.empty() && RunOf(info.parent) == RunOf(info.name)) {
    options.parent = fmt::format("{}/{}", RunOf(destination), LeafOf(info.parent));
  }

  // The ranks share one outcome, so the first speaks for all. Destroying these waits for them.
  std::vector<std::future<absl::StatusOr<SaveResult>>> others;
  for (options.member.rank = 1; options.member.rank < world_size; ++options.member.rank) {
    others.push_back(std::async(std::launch::async, CopyRank, from, std::cref(original), to,
                                destination, options));
  }
  options.member.rank = 0;
  options.call = call;
  ASSIGN_OR_RETURN(SaveResult saved, CopyRank(from, original, to, destination, options));
  return std::move(saved.checkpoint);
}

absl::StatusOr<CheckpointInfo> Copy(const Client& client, std::string_view source,
                                    std::string_view destination, const CopyOptions& copy) {
  RETURN_IF_ERROR(CheckpointName::ParseExact(destination).status());
  if (ProjectOf(source) == ProjectOf(destination)) {
    return Admin(client).Copy(source, destination, copy.overwrite, copy.call);
  }
  return CopyBetween(client, source, client, destination, copy);
}

}  // namespace shardkeep::internal
