#include "common/shard_list.h"

#include "absl/hash/hash.h"

namespace shardkeep {

void ShardList::Add(uint32_t entry, const Box& box) { shards_.push_back({entry, NumberOf(box)}); }

uint32_t ShardList::NumberOf(const Box& box) {
  // Boxes mostly come again in the order in which they first came.
  const uint32_t likely = shards_.empty() ? 0 : shards_.back().box + 1;
  if (likely < boxes_.size() && boxes_[likely] == box) return likely;
  const size_t hash = absl::HashOf(box.offsets, box.sizes);
  const auto [known, is_new] = by_hash_.try_emplace(hash, boxes_.size());
  if (!is_new && boxes_[known->second] == box) return known->second;
  boxes_.push_back(box);
  return boxes_.size() - 1;
}

void ShardList::Shrink() {
  shards_.shrink_to_fit();
  boxes_.shrink_to_fit();
  by_hash_ = decltype(by_hash_)();
}

int64_t ShardList::MemoryBytes() const {
  return static_cast<int64_t>(shards_.size() * sizeof(Numbers) + boxes_.size() * sizeof(Box));
}

}  // namespace shardkeep
