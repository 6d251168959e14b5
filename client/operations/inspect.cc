#include "client/operations/inspect.h"

#include <map>

#include "client/formats/key_filter.h"
#include "client/formats/original.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

absl::Status AddStats(const Client& client, const CallOptions& call, Inspection& inspection) {
  std::vector<std::string> keys;
  // Statistics with no owner are of a key's first copy.
  std::map<std::pair<std::string_view, std::optional<int>>, InspectedEntry*> entry_of;
  for (InspectedEntry& inspected : inspection.entries) {
    const Entry& entry = inspected.stored.entry;
    if (entry.kind != EntryKind::kTensor) continue;
    if (entry_of.try_emplace({entry.key, std::nullopt}, &inspected).second) {
      keys.push_back(entry.key);
    }
    entry_of.try_emplace({entry.key, inspected.stored.owner}, &inspected);
  }
  if (keys.empty()) return absl::OkStatus();

  const std::string& name = inspection.checkpoint.name;
  ASSIGN_OR_RETURN(const std::vector<TensorStats> all, Admin(client).Stats(name, keys, call));
  ASSIGN_OR_RETURN(const CheckpointInfo now, client.Get(name, call));
  if (now.version != inspection.checkpoint.version) {
    return Error(absl::StatusCode::kAborted, "{} was overwritten meanwhile; try again", name);
  }
  for (const TensorStats& stats : all) {
    const auto found = entry_of.find({stats.key, stats.owner});
    if (found != entry_of.end()) found->second->stats = stats;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Inspection> Inspect(const Client& client, std::string_view name,
                                   const InspectOptions& options) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint,
                   client.Open(name, {.call = options.call, .all_ranks = true, .shards = true}));
  const KeyFilter filter(options.keys);
  RETURN_IF_ERROR(filter.CheckAllMatch(checkpoint->entries()));
  Inspection inspection{checkpoint->info(), {}};
  for (const StoredEntry& stored : checkpoint->entries()) {
    if (IsRecord(stored.entry)) continue;
    if (filter.Picks(stored.entry.key)) inspection.entries.push_back({stored});
  }
  if (options.stats) RETURN_IF_ERROR(AddStats(client, options.call, inspection));
  return inspection;
}

}  // namespace shardkeep::internal
