// A long list of shards, in little memory.
#pragma once

#include <cstdint>
#include <ranges>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/box.h"

namespace shardkeep {

// A box of the entry with that number. It borrows the box.
struct EntryBox {
  uint32_t entry;
  const Box& box;
};

// A model has thousands of tensors but few shapes, and tensors of one shape are cut alike. So each
// distinct box is kept once, and a shard takes 8 bytes instead of 88.
class ShardList {
 public:
  // Invalidates the boxes that were handed out.
  void Add(uint32_t entry, const Box& box);
  void Reserve(size_t shards) { shards_.reserve(shards); }
  // Frees what only Add needs.
  void Shrink();

  size_t size() const { return shards_.size(); }
  EntryBox operator[](size_t i) const { return {shards_[i].entry, boxes_[shards_[i].box]}; }
  auto All() const {
    return std::views::transform(
        shards_, [this](const Numbers& it) { return EntryBox{it.entry, boxes_[it.box]}; });
  }
  int64_t MemoryBytes() const;

 private:
  struct Numbers {
    uint32_t entry;
    uint32_t box;
  };

  uint32_t NumberOf(const Box& box);

  std::vector<Numbers> shards_;
  std::vector<Box> boxes_;
  absl::flat_hash_map<size_t, uint32_t> by_hash_;
};

}  // namespace shardkeep
