#include "server/planner/merge_entries.h"

#include <string>

#include "absl/container/flat_hash_set.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::server {
namespace {

std::string Describe(const Entry& entry) {
  if (entry.per_rank && !entry.may_differ) return "per-rank state";
  if (entry.kind == EntryKind::kValue) return "a value";
  if (entry.kind == EntryKind::kFile) return "a file";
  return fmt::format("{} {}", DTypeName(entry.dtype), ShapeToString(entry.shape));
}

bool HaveOneType(const Entry& a, const Entry& b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.shape == b.shape;
}

using Keys = absl::flat_hash_set<std::string_view>;

// The keys that some rank allows to differ, and that another describes differently.
Keys FindUnevenKeys(std::span<const LocalPlan* const> plans) {
  absl::flat_hash_set<const std::vector<Entry>*> lists;
  absl::flat_hash_map<std::string_view, const Entry*> allowed;
  for (const LocalPlan* plan : plans) {
    if (!lists.insert(plan->entries.get()).second) continue;
    for (const Entry& entry : *plan->entries) {
      if (entry.may_differ) allowed.try_emplace(entry.key, &entry);
    }
  }
  Keys uneven;
  if (allowed.empty()) return uneven;
  for (const std::vector<Entry>* list : lists) {
    for (const Entry& entry : *list) {
      const auto found = allowed.find(entry.key);
      if (found == allowed.end()) continue;
      const Entry& other = *found->second;
      if (!entry.may_differ || entry.from_numpy != other.from_numpy || !HaveOneType(entry, other)) {
        uneven.insert(found->first);
      }
    }
  }
  return uneven;
}

absl::Status CheckAgreement(const Entry& a, int rank_a, const Entry& b, int rank_b) {
  const bool alike =
      a.per_rank == b.per_rank && (a.per_rank ? a.may_differ == b.may_differ : HaveOneType(a, b));
  if (alike && (a.per_rank || a.nesting == b.nesting)) return absl::OkStatus();
  const ErrorInfo info{Reason::kRanksDisagree, {a.key}, {rank_a, rank_b}};
  if (alike) {
    return Error(info, "{}: ranks {} and {} hold it at different places in their state",
                 Quote(a.key), rank_a, rank_b);
  }
  return Error(info, "{}: rank {} has {}, but rank {} has {}", Quote(a.key), rank_a, Describe(a),
               rank_b, Describe(b));
}

class Merger {
 public:
  explicit Merger(Keys uneven) : uneven_(std::move(uneven)) {}

  absl::Status AddRank(const std::vector<Entry>& list) {
    const auto rank = static_cast<int>(merged_.ids.size());
    Seen& seen = seen_[&list];
    if (seen.ids == nullptr) {
      ASSIGN_OR_RETURN(seen, Merge(list, rank));
    } else if (!seen.per_rank.empty()) {
      auto ids = std::make_shared<std::vector<uint32_t>>(*seen.ids);
      for (const uint32_t local : seen.per_rank) (*ids)[local] = Add(AsStored(list[local]), rank);
      seen.ids = std::move(ids);
    }
    merged_.ids.push_back(seen.ids);
    merged_.rank_key_sets.push_back(seen.key_set);
    return CheckLimit("entries", merged_.entries.size(), kMaxEntries);
  }

  MergedEntries Finish() && {
    if (seen_.size() == 1) merged_.rank_key_sets.clear();
    for (LayoutEntry& entry : merged_.entries) {
      if (entry.key_sets.size() == seen_.size()) entry.key_sets = std::vector<uint32_t>();
    }
    return std::move(merged_);
  }

 private:
  // A list of entries that some rank has already brought.
  struct Seen {
    std::shared_ptr<const std::vector<uint32_t>> ids;
    std::vector<uint32_t> per_rank;
    uint32_t key_set = 0;
  };

  absl::StatusOr<Seen> Merge(const std::vector<Entry>& list, int rank) {
    auto ids = std::make_shared<std::vector<uint32_t>>();
    Seen seen{ids, {}, static_cast<uint32_t>(seen_.size() - 1)};
    for (const Entry& described : list) {
      const Entry& entry = AsStored(described);
      const auto [first, is_new] =
          merged_.by_key.try_emplace(described.key, merged_.entries.size());
      if (!is_new) {
        RETURN_IF_ERROR(CheckAgreement(merged_.entries[first->second].entry,
                                       first_ranks_[first->second], entry, rank));
      }
      if (entry.per_rank) seen.per_rank.push_back(ids->size());
      ids->push_back(is_new || entry.per_rank ? Add(entry, rank) : first->second);
      if (!entry.per_rank) merged_.entries[ids->back()].key_sets.push_back(seen.key_set);
    }
    return seen;
  }

  // Valid until the next call.
  const Entry& AsStored(const Entry& entry) {
    const bool is_refused = entry.per_rank || entry.kind == EntryKind::kFile;
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): the plans outlive the merge.
    if (uneven_.empty() || !uneven_.contains(entry.key) || is_refused) return entry;
    copy_ = entry;
    copy_.per_rank = copy_.may_differ = true;
    return copy_;
  }

  uint32_t Add(const Entry& entry, int rank) {
    merged_.entries.push_back({entry, entry.per_rank ? std::optional(rank) : std::nullopt});
    first_ranks_.push_back(rank);
    return merged_.entries.size() - 1;
  }

  const Keys uneven_;
  Entry copy_;
  MergedEntries merged_;
  std::vector<int> first_ranks_;
  absl::flat_hash_map<const std::vector<Entry>*, Seen> seen_;
};

}  // namespace

absl::StatusOr<MergedEntries> MergeEntries(std::span<const LocalPlan* const> plans) {
  Merger merger(FindUnevenKeys(plans));
  for (const LocalPlan* plan : plans) RETURN_IF_ERROR(merger.AddRank(*plan->entries));
  return std::move(merger).Finish();
}

}  // namespace shardkeep::server
