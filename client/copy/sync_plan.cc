#include "client/copy/sync_plan.h"

#include <algorithm>

#include "common/status.h"

namespace shardkeep::internal {
namespace {

bool WasSeen(const SyncDestination& destination, const std::string& name, uint64_t content_id) {
  const auto seen = destination.seen.find(name);
  return seen != destination.seen.end() && seen->second == content_id;
}

bool MayLose(const SyncDestination& destination, const CheckpointInfo& there) {
  return destination.may_overwrite || WasSeen(destination, there.name, there.content_id);
}

// A lower step that was committed later is news: its trainer has gone back.
bool IsOlder(const CheckpointInfo& source, const CheckpointInfo& own) {
  return source.step && source.step < own.step && source.commit_time < own.commit_time;
}

// Pairs the names, and puts each of the destination's own checkpoints after those that it follows
// there, and after the older ones that are still to come.
absl::StatusOr<std::vector<Pairing>> Interleave(std::vector<Pairing> wanted,
                                                const SyncDestination& destination) {
  std::map<std::string_view, Pairing*> by_name;
  for (Pairing& pairing : wanted) by_name[pairing.name] = &pairing;
  for (const CheckpointInfo& there : destination.listed) {
    const auto found = by_name.find(there.name);
    if (found == by_name.end()) continue;
    found->second->there = there;
    if (found->second->is_copied() || MayLose(destination, there)) continue;
    return Error(
        absl::StatusCode::kAlreadyExists,
        "the destination has a {} that is not a copy of the source's; ask to overwrite it, "
        "or sync to another name",
        there.name);
  }
  std::vector<Pairing> all;
  const Pairing* next = wanted.data();
  const Pairing* const end = next + wanted.size();
  for (const CheckpointInfo& there : destination.listed) {
    if (const auto paired = by_name.find(there.name); paired != by_name.end()) {
      while (paired->second->is_copied() && next <= paired->second) all.push_back(*next++);
      continue;
    }
    while (next != end && !next->is_copied() && IsOlder(next->source, there))
      all.push_back(*next++);
    all.push_back({there, there.name, there, /*is_own=*/true});
  }
  all.insert(all.end(), next, end);
  return all;
}

// Under rules, what is missing has expired if it was there earlier in this sync, or if the
// destination has a later step after it.
SyncPlan WithoutExpired(const std::vector<Pairing>& all, const SyncDestination& destination) {
  SyncPlan plan;
  const CheckpointInfo* furthest = nullptr;
  for (auto it = all.rbegin(); it != all.rend(); ++it) {
    const CheckpointInfo& source = it->source;
    const bool is_passed =
        furthest != nullptr && (!furthest->step || source.step <= furthest->step);
    if (it->is_copied() && !is_passed) furthest = &source;
    const bool has_expired = !it->there && source.tags.empty() &&
                             (is_passed || WasSeen(destination, it->name, source.content_id));
    (has_expired ? plan.expired : plan.in_order).push_back(*it);
  }
  std::ranges::reverse(plan.in_order);
  std::ranges::reverse(plan.expired);
  return plan;
}

// As after a failover, when both sites have gone on training.
absl::Status CheckNoneIsPushedOut(const std::vector<Pairing>& in_order,
                                  const SyncDestination& destination) {
  const CheckpointInfo* furthest = nullptr;
  for (const Pairing& it : in_order) {
    const CheckpointInfo& info = it.source;
    const bool is_lower = furthest != nullptr && info.step < furthest->step;
    if (it.is_own && !is_lower && !info.pinned && info.tags.empty() &&
        !MayLose(destination, info)) {
      furthest = &info;
    } else if (!it.is_copied() && is_lower && info.step) {
      return Error(absl::StatusCode::kAlreadyExists,
                   "only the destination has {}, and its retention would take {} for newer and may "
                   "delete it; pin, tag or delete it there, or ask to overwrite",
                   furthest->name, it.name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SyncPlan> SyncPlan::Make(std::vector<Pairing> wanted,
                                        const SyncDestination& destination) {
  SyncPlan plan;
  ASSIGN_OR_RETURN(plan.in_order, Interleave(std::move(wanted), destination));
  if (destination.rules == Retention()) return plan;
  if (std::ssize(destination.listed) >= destination.rules.keep_last) {
    plan = WithoutExpired(plan.in_order, destination);
  }
  RETURN_IF_ERROR(CheckNoneIsPushedOut(plan.in_order, destination));
  return plan;
}

}  // namespace shardkeep::internal
