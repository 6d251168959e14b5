#include "client/load/listing.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "client/rpc/convert.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep::internal {
namespace {

constexpr size_t kMismatchesShown = 20;

absl::Status ValidateTarget(const LoadTarget& target) {
  RETURN_IF_ERROR(ValidateBox(target.box, target.shape));
  if (!target.strides_bytes.empty() && target.strides_bytes.size() != target.box.ndim()) {
    return InvalidArgument("a target has {} strides for {} dimensions", target.strides_bytes.size(),
                           target.box.ndim());
  }
  if (target.data == nullptr && !target.deliver && !target.box.empty()) {
    return InvalidArgument("target {} has no memory", target.box.ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Listing::Add(const v1::ListingPage& page) {
  for (const v1::ListedEntry& listed : page.entries()) {
    StoredEntry& stored = entries_.emplace_back();
    ASSIGN_OR_RETURN(stored.entry, FromProto(listed.entry()));
    if (listed.has_owner()) stored.owner = listed.owner();
    if (listed.has_holder()) stored.holder = listed.holder();
    stored.replicas_differ = listed.replicas_differ();
    ids_.push_back(listed.id());
  }
  for (const v1::ListedShard& shard : page.shards()) {
    const auto id = std::ranges::lower_bound(ids_, shard.entry_id());
    if (id == ids_.end()) return absl::InternalError("the server listed a shard of no entry");
    entries_[id - ids_.begin()].shards.push_back(
        {FromProto(shard.box()), static_cast<int>(shard.rank())});
  }
  if (!page.last()) return absl::OkStatus();

  info_ = InfoFromProto(page.checkpoint());
  manifest_id_ = page.checkpoint().manifest_id();
  positions_.reserve(entries_.size());
  for (uint32_t i = 0; i < entries_.size(); ++i) {
    positions_.try_emplace({entries_[i].entry.key, kShared}, i);
    if (entries_[i].owner) positions_.try_emplace({entries_[i].entry.key, *entries_[i].owner}, i);
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> Listing::Find(const LoadTarget& target) const {
  auto found = positions_.find({target.key, kShared});
  if (found == positions_.end()) return NotFound("is missing");
  if (entries_[found->second].owner) {
    if (!target.owner && world_size_ != info_.world_size) {
      return NotFound("is per-rank state of {} ranks, and this load has {}", info_.world_size,
                      world_size_);
    }
    const int owner = target.owner.value_or(rank_);
    found = owner < 0 ? positions_.end() : positions_.find({target.key, owner});
    if (found == positions_.end()) return NotFound("has no copy for rank {}", owner);
  }
  const Entry& entry = entries_[found->second].entry;
  if (entry.dtype != target.dtype || entry.shape != target.shape) {
    RETURN_IF_ERROR(DTypeFromNumber(static_cast<int>(target.dtype)).status());
    return NotFound("is {} {}, not {} {}", DTypeName(entry.dtype), ShapeToString(entry.shape),
                    DTypeName(target.dtype), ShapeToString(target.shape));
  }
  return found->second;
}

absl::StatusOr<std::vector<uint32_t>> Listing::Match(std::span<const LoadTarget> targets) const {
  std::vector<uint32_t> ids;
  ids.reserve(targets.size());
  ErrorInfo mismatch{Reason::kStateMismatch};
  absl::flat_hash_set<std::string_view> reported;
  std::string text;
  for (const LoadTarget& target : targets) {
    const absl::StatusOr<uint32_t> position = Find(target);
    if (position.ok()) {
      if (const absl::Status valid = ValidateTarget(target); !valid.ok()) {
        return Annotate(valid, Quote(target.key));
      }
      ids.push_back(ids_[*position]);
    } else if (reported.insert(target.key).second) {
      mismatch.keys.push_back(target.key);
      if (mismatch.keys.size() > kMismatchesShown) continue;
      text += fmt::format("\n  {} {}", Quote(target.key), Message(position.status()));
    }
  }
  if (mismatch.keys.empty()) return ids;
  if (mismatch.keys.size() > kMismatchesShown) {
    text += fmt::format("\n  and {} more", mismatch.keys.size() - kMismatchesShown);
  }
  return Error(mismatch, "{} does not hold what was asked for:{}", info_.name, text);
}

}  // namespace shardkeep::internal
