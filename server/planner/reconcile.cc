#include "server/planner/reconcile.h"

#include <algorithm>
#include <numeric>

#include "common/limits.h"
#include "common/piece_cut.h"
#include "common/status.h"
#include "common/text.h"
#include "common/tiling.h"
#include "server/planner/merge_entries.h"

namespace shardkeep::server {
namespace {

// A rank's claim to a box that is not empty.
struct Holding {
  const Box* box = nullptr;
  int rank = 0;
  uint32_t local = 0;
};

using Holdings = std::span<Holding>;

class Reconciler {
 public:
  Reconciler(std::span<const LocalPlan* const> plans, MergedEntries merged)
      : plans_(plans), merged_(std::move(merged)), entries_(merged_.entries) {}

  absl::StatusOr<GlobalPlan> Run() && {
    GroupByEntry();
    SettleTies();
    const size_t most_shards = std::min<size_t>(holdings_.size(), kMaxShards);
    shards_.Reserve(most_shards);
    writers_.reserve(most_shards);
    holders_.reserve(most_shards);
    for (uint32_t entry = 0; entry < entries_.size(); ++entry) {
      entries_[entry].first_shard = shards_.size();
      if (entries_[entry].entry.tied_to.empty()) RETURN_IF_ERROR(AddShards(entry));
    }
    RETURN_IF_ERROR(CheckPieces());
    std::vector<RankPlan> ranks = Assign();
    return GlobalPlan{
        std::make_shared<Layout>(plans_.size(), std::move(entries_), std::move(shards_),
                                 std::move(writers_), std::move(merged_.rank_key_sets)),
        std::move(ranks)};
  }

 private:
  Holdings HoldingsOf(uint32_t entry) {
    return std::span(holdings_).subspan(starts_[entry], starts_[entry + 1] - starts_[entry]);
  }

  template <typename Visit>
  void ForEachHolding(const Visit& visit) const {
    for (int rank = 0; rank < std::ssize(plans_); ++rank) {
      const std::vector<uint32_t>& entry_ids = *merged_.ids[rank];
      const ShardList& shards = plans_[rank]->shards;
      for (uint32_t local = 0; local < shards.size(); ++local) {
        const Box& box = shards[local].box;
        if (!box.empty()) visit(entry_ids[shards[local].entry], Holding{&box, rank, local});
      }
    }
  }

  // A counting sort, which leaves each entry's holdings in rank order.
  void GroupByEntry() {
    starts_.assign(entries_.size() + 1, 0);
    ForEachHolding([&](uint32_t entry, const Holding&) { ++starts_[entry + 1]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    holdings_.resize(starts_.back());
    std::vector<size_t> next = starts_;
    ForEachHolding([&](uint32_t entry, const Holding& held) { holdings_[next[entry]++] = held; });
  }

  // A tie stands if every rank that holds a part of either tensor declares it and holds the same
  // boxes of both. Otherwise the two are stored apart, which is always right.
  void SettleTies() {
    for (uint32_t entry = 0; entry < entries_.size(); ++entry) {
      const Holdings held = HoldingsOf(entry);
      if (held.empty()) continue;
      const auto declared = [&](const Holding& holding) -> const std::string& {
        const LocalPlan& plan = *plans_[holding.rank];
        return (*plan.entries)[plan.shards[holding.local].entry].tied_to;
      };
      const std::string& target = declared(held.front());
      const auto same = [&](const Holding& mine, const Holding& theirs) {
        return declared(mine) == target && mine.rank == theirs.rank && *mine.box == *theirs.box;
      };
      const bool tied = !target.empty() && !entries_[entry].owner &&
                        !entries_[merged_.by_key.at(target)].owner &&
                        std::ranges::equal(held, HoldingsOf(merged_.by_key.at(target)), same);
      entries_[entry].entry.tied_to = tied ? target : "";
    }
    // An empty tensor has no holders, so the ranks' declarations could form a chain.
    for (uint32_t entry = 0; entry < entries_.size(); ++entry) {
      if (HoldingsOf(entry).empty()) entries_[entry].entry.tied_to.clear();
    }
  }

  absl::Status AddShards(uint32_t entry) {
    Holdings held = HoldingsOf(entry);
    const auto order = [](const Holding& a, const Holding& b) { return TileOrder(*a.box, *b.box); };
    if (!std::ranges::is_sorted(held, order)) std::ranges::stable_sort(held, order);

    boxes_.clear();
    while (!held.empty()) {
      // One rank naming a box twice is no replica: it is left to be found as an overlap.
      size_t count = 1;
      while (count < held.size() && *held[count].box == *held[0].box &&
             held[count].rank != held[count - 1].rank) {
        ++count;
      }
      boxes_.push_back(held[0].box);
      shards_.Add(entry, *held[0].box);
      writers_.push_back(held[0].rank);
      holders_.push_back(held.first(count));
      held = held.subspan(count);
    }
    entries_[entry].shard_count = boxes_.size();
    RETURN_IF_ERROR(CheckLimit("shards", shards_.size(), kMaxShards));

    const auto fault = FindTilingFault(entries_[entry].entry.shape, boxes_);
    if (!fault.ok()) return Annotate(fault.status(), Quote(entries_[entry].entry.key));
    return fault->has_value() ? Describe(entry, **fault) : absl::OkStatus();
  }

  absl::Status Describe(uint32_t index, const TilingFault& fault) {
    const Entry& entry = entries_[index].entry;
    if (fault.overlap) {
      const size_t a = entries_[index].first_shard + fault.overlap->first;
      const size_t b = entries_[index].first_shard + fault.overlap->second;
      return Error({Reason::kBadTiling, {entry.key}, {writers_[a], writers_[b]}},
                   "{}: rank {}'s shard {} and rank {}'s shard {} overlap in {}", Quote(entry.key),
                   writers_[a], shards_[a].box.ToString(), writers_[b], shards_[b].box.ToString(),
                   fault.region.ToString());
    }
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(plans_); ++rank) {
      if (std::ranges::count(*merged_.ids[rank], index) > 0) ranks.push_back(rank);
    }
    return Error({Reason::kBadTiling, {entry.key}, ranks},
                 "{}: no rank holds {} of shape {}; the key comes from {}", Quote(entry.key),
                 fault.region.ToString(), ShapeToString(entry.shape), DescribeRanks(ranks));
  }

  // Past this check, no sum of shards' sizes overflows.
  absl::Status CheckPieces() const {
    uint64_t pieces = 0;
    for (const EntryBox shard : shards_.All()) {
      const DType dtype = entries_[shard.entry].entry.dtype;
      pieces += PieceCut(shard.box, ElementBytes(dtype), kPieceBytes).count();
      RETURN_IF_ERROR(CheckLimit("pieces", pieces, kMaxPieces));
    }
    return absl::OkStatus();
  }

  // 0 for a value or a file.
  int64_t TensorBytes(EntryBox shard) const {
    const Entry& entry = entries_[shard.entry].entry;
    return entry.kind == EntryKind::kTensor ? shard.box.elements() * ElementBytes(entry.dtype) : 0;
  }

  // Largest replicas first, each to its least loaded holder.
  void Balance(std::vector<RankPlan>& ranks) {
    std::vector<std::pair<int64_t, uint32_t>> replicated;
    for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
      const int64_t bytes = TensorBytes(shards_[shard]);
      if (holders_[shard].size() == 1 || bytes == 0) {
        ranks[writers_[shard]].tensor_bytes += bytes;
      } else {
        replicated.emplace_back(-bytes, shard);
      }
    }
    std::ranges::sort(replicated);
    for (const auto& [negated_bytes, shard] : replicated) {
      const auto load = [&](const Holding& holder) { return ranks[holder.rank].tensor_bytes; };
      writers_[shard] = std::ranges::min(holders_[shard], {}, load).rank;
      ranks[writers_[shard]].tensor_bytes -= negated_bytes;
    }
  }

  std::vector<RankPlan> Assign() {
    std::vector<RankPlan> ranks(plans_.size());
    Balance(ranks);
    std::vector<size_t> counts(ranks.size());
    for (const int writer : writers_) ++counts[writer];
    for (size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].write.reserve(counts[rank]);
    for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
      for (const Holding& holder : holders_[shard]) {
        const ShardRef ref{holder.local, shard};
        if (holder.rank == writers_[shard]) ranks[holder.rank].write.push_back(ref);
        if (holders_[shard].size() > 1) ranks[holder.rank].compare.push_back(ref);
      }
    }
    for (RankPlan& rank : ranks) {
      for (std::vector<ShardRef>* refs : {&rank.write, &rank.compare}) {
        if (!std::ranges::is_sorted(*refs, {}, &ShardRef::local)) {
          std::ranges::sort(*refs, {}, &ShardRef::local);
        }
      }
    }
    return ranks;
  }

  const std::span<const LocalPlan* const> plans_;
  MergedEntries merged_;
  std::vector<LayoutEntry>& entries_;
  std::vector<Holding> holdings_;
  std::vector<size_t> starts_;  // Of each entry's holdings.
  ShardList shards_;
  std::vector<int> writers_;       // Of each shard.
  std::vector<Holdings> holders_;  // Of each shard, by ascending rank.
  std::vector<const Box*> boxes_;  // Scratch.
};

}  // namespace

absl::StatusOr<GlobalPlan> Reconcile(std::span<const LocalPlan* const> plans) {
  ASSIGN_OR_RETURN(MergedEntries merged, MergeEntries(plans));
  return Reconciler(plans, std::move(merged)).Run();
}

}  // namespace shardkeep::server
