#include "server/format/layout.h"

#include <algorithm>
#include <numeric>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/tiling.h"
#include "common/validate.h"
#include "shardkeep/v1/storage.pb.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

// Up to this many shards are searched one by one.
constexpr uint32_t kFewShards = 8;

}  // namespace

Layout::Layout(int world_size, std::vector<LayoutEntry> entries, ShardList shards,
               std::vector<int> writers, std::vector<uint32_t> rank_key_sets)
    : world_size_(world_size),
      entries_(std::move(entries)),
      shards_(std::move(shards)),
      writers_(std::move(writers)),
      rank_key_sets_(std::move(rank_key_sets)) {
  shards_.Shrink();
  writers_.shrink_to_fit();
  for (int rank = 0; rank < std::ssize(rank_key_sets_); ++rank) {
    if (rank_key_sets_[rank] == lowest_ranks_.size()) lowest_ranks_.push_back(rank);
  }
  by_key_.reserve(entries_.size());
  for (uint32_t i = 0; i < entries_.size(); ++i) {
    by_key_.try_emplace({entries_[i].entry.key, entries_[i].owner.value_or(-1)}, i);
    if (entries_[i].owner) first_per_rank_.try_emplace(entries_[i].entry.key, i);
  }
}

std::string Layout::Encode() const {
  v1::Layout record;
  record.set_world_size(world_size_);
  for (const LayoutEntry& entry : entries_) {
    v1::LayoutEntry& out = *record.add_entries();
    ToProto(entry.entry, out.mutable_entry());
    if (entry.owner) out.set_owner(*entry.owner);
    out.set_shards(entry.shard_count);
    out.mutable_key_sets()->Assign(entry.key_sets.begin(), entry.key_sets.end());
  }
  record.mutable_rank_key_sets()->Assign(rank_key_sets_.begin(), rank_key_sets_.end());
  record.mutable_shard_ranks()->Assign(writers_.begin(), writers_.end());
  size_t numbers = 0;
  for (const LayoutEntry& entry : entries_)
    numbers += 2 * entry.entry.shape.size() * entry.shard_count;
  record.mutable_shard_boxes()->Reserve(static_cast<int>(numbers));
  for (const EntryBox shard : shards_.All()) {
    for (const int64_t offset : shard.box.offsets) record.add_shard_boxes(offset);
    for (const int64_t size : shard.box.sizes) record.add_shard_boxes(size);
  }
  return record.SerializeAsString();
}

absl::StatusOr<std::shared_ptr<const Layout>> Layout::Decode(std::string_view encoded) {
  const absl::Status malformed = Damaged("its layout is malformed");
  v1::Layout record;
  if (!record.ParseFromArray(encoded.data(), static_cast<int>(encoded.size()))) return malformed;
  if (record.world_size() > kMaxRanks) return malformed;

  std::vector<LayoutEntry> entries;
  ShardList shards;
  shards.Reserve(record.shard_ranks_size());
  std::span<const int64_t> numbers(record.shard_boxes().data(), record.shard_boxes_size());
  const auto take = [&](size_t count) {
    const auto taken = std::exchange(numbers, numbers.subspan(count)).first(count);
    return Dims(taken.begin(), taken.end());
  };
  for (const v1::LayoutEntry& stored : record.entries()) {
    absl::StatusOr<Entry> entry = FromProto(stored.entry());
    if (!entry.ok()) return Damaged("its layout is malformed: {}", Message(entry.status()));
    const size_t ndim = entry->shape.size();
    if (stored.shards() > record.shard_ranks_size() - shards.size() ||
        2 * ndim * stored.shards() > numbers.size() || stored.owner() >= record.world_size()) {
      return malformed;
    }
    const auto index = static_cast<uint32_t>(entries.size());
    entries.push_back({*std::move(entry),
                       stored.has_owner() ? std::optional<int>(stored.owner()) : std::nullopt,
                       static_cast<uint32_t>(shards.size()),
                       stored.shards(),
                       {stored.key_sets().begin(), stored.key_sets().end()}});
    for (uint32_t i = 0; i < stored.shards(); ++i) shards.Add(index, {take(ndim), take(ndim)});
  }
  if (!numbers.empty() || std::cmp_not_equal(shards.size(), record.shard_ranks_size()))
    return malformed;
  auto layout = std::make_shared<Layout>(
      record.world_size(), std::move(entries), std::move(shards),
      std::vector<int>(record.shard_ranks().begin(), record.shard_ranks().end()),
      std::vector(record.rank_key_sets().begin(), record.rank_key_sets().end()));
  RETURN_IF_ERROR(layout->Validate());
  return layout;
}

absl::Status Layout::Validate() const {
  if (by_key_.size() != entries_.size()) return Damaged("its layout repeats a key");
  if (!rank_key_sets_.empty() && std::ssize(rank_key_sets_) != world_size_) {
    return Damaged("its layout lists the keys of another number of ranks");
  }
  std::vector<const Box*> boxes;
  for (const LayoutEntry& stored : entries_) {
    const Entry& entry = stored.entry;
    bool sound = entry.per_rank == stored.owner.has_value() &&
                 (entry.kind == EntryKind::kTensor || entry.shape.empty()) &&
                 std::ranges::is_sorted(stored.key_sets) &&
                 (stored.key_sets.empty() || stored.key_sets.back() < lowest_ranks_.size());
    boxes.clear();
    for (uint32_t i = 0; i < stored.shard_count; ++i) {
      const Box& box = *boxes.emplace_back(&shards_[stored.first_shard + i].box);
      sound = sound && ValidateBox(box, entry.shape).ok() && !box.empty();
    }
    if (sound && entry.tied_to.empty()) {
      const auto fault = FindTilingFault(entry.shape, boxes);
      sound = fault.ok() && !fault->has_value();
    } else if (sound) {
      const std::optional<uint32_t> index = Find(entry.tied_to, std::nullopt);
      const Entry* target = index ? &entries_[*index].entry : nullptr;
      sound = boxes.empty() && target != nullptr && target->tied_to.empty() &&
              target->kind == entry.kind && target->dtype == entry.dtype &&
              target->shape == entry.shape;
    }
    if (!sound) return Damaged("its layout is unsound at {}", Quote(entry.key));
  }
  return absl::OkStatus();
}

int64_t Layout::MemoryBytes() const {
  // Each shard has a writer, and a place in a sweep.
  size_t bytes = shards_.MemoryBytes() + shards_.size() * 16 + rank_key_sets_.size() * 8;
  for (const LayoutEntry& stored : entries_) {
    bytes += sizeof stored + 32 + stored.entry.key.size() + stored.entry.nesting.size() +
             stored.key_sets.capacity() * sizeof(uint32_t);
  }
  return static_cast<int64_t>(bytes);
}

std::optional<uint32_t> Layout::Find(std::string_view key, std::optional<int> owner) const {
  const auto found = by_key_.find({key, owner.value_or(-1)});
  return found == by_key_.end() ? std::nullopt : std::optional(found->second);
}

bool Layout::IsFirstOfKey(uint32_t entry) const {
  return !entries_[entry].owner || first_per_rank_.at(entries_[entry].entry.key) == entry;
}

size_t Layout::CountKeys() const {
  return first_per_rank_.size() +
         std::ranges::count_if(entries_, [](const LayoutEntry& it) { return !it.owner; });
}

std::optional<int> Layout::Holder(uint32_t entry, std::optional<int> preferred) const {
  if (entries_[entry].is_uneven()) {
    for (int rank = 0; rank < world_size_; ++rank) {
      if (!Find(entries_[entry].entry.key, rank)) return entries_[CopyFor(entry, preferred)].owner;
    }
  }
  const std::vector<uint32_t>& key_sets = entries_[entry].key_sets;
  if (key_sets.empty()) return std::nullopt;
  const bool held = preferred && std::ranges::binary_search(key_sets, rank_key_sets_[*preferred]);
  return held ? *preferred : lowest_ranks_[key_sets.front()];
}

uint32_t Layout::CopyFor(uint32_t entry, std::optional<int> rank) const {
  const std::string& key = entries_[entry].entry.key;
  return Find(key, rank).value_or(first_per_rank_.at(key));
}

const LayoutEntry& Layout::Stored(uint32_t entry) const {
  const std::string& target = entries_[entry].entry.tied_to;
  return entries_[target.empty() ? entry : *Find(target, std::nullopt)];
}

Layout::Sweep Layout::MakeSweep(const LayoutEntry& tensor) const {
  Sweep best;
  size_t most_offsets = 0;
  std::vector<uint32_t> order(tensor.shard_count);
  for (size_t dim = 0; dim < tensor.entry.shape.size() && most_offsets < order.size(); ++dim) {
    const auto offset = [&](uint32_t shard) { return shards_[shard].box.offsets[dim]; };
    std::iota(order.begin(), order.end(), tensor.first_shard);
    std::ranges::stable_sort(order, {}, offset);
    size_t offsets = 1;
    for (size_t i = 1; i < order.size(); ++i) offsets += offset(order[i]) != offset(order[i - 1]);
    if (offsets > most_offsets) {
      most_offsets = offsets;
      best = {dim, order, {}};
    }
  }
  int64_t reach = 0;
  for (const uint32_t shard : best.shards) {
    reach = std::max(reach, shards_[shard].box.end(best.dim));
    best.reach.push_back(reach);
  }
  return best;
}

void Layout::ForEachOverlap(const LayoutEntry& tensor, const Box& box,
                            absl::FunctionRef<void(uint32_t, const Box&)> visit) const {
  const auto consider = [&](uint32_t shard) {
    if (const std::optional<Box> overlap = Intersect(shards_[shard].box, box)) {
      visit(shard, *overlap);
    }
  };
  if (tensor.shard_count <= kFewShards) {
    for (uint32_t i = 0; i < tensor.shard_count; ++i) consider(tensor.first_shard + i);
    return;
  }
  std::call_once(sweeps_made_, [this] {
    for (const LayoutEntry& entry : entries_) {
      if (entry.shard_count > kFewShards) sweeps_[entry.first_shard] = MakeSweep(entry);
    }
  });
  const Sweep& sweep = sweeps_.at(tensor.first_shard);
  for (size_t i =
           std::ranges::upper_bound(sweep.reach, box.offsets[sweep.dim]) - sweep.reach.begin();
       i < sweep.shards.size() &&
       shards_[sweep.shards[i]].box.offsets[sweep.dim] < box.end(sweep.dim);
       ++i) {
    consider(sweep.shards[i]);
  }
}

}  // namespace shardkeep::server
