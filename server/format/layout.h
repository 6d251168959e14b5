// A checkpoint's entries and shards, without its data.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/shard_list.h"
#include "shardkeep/entry.h"

namespace shardkeep::server {

struct LayoutEntry {
  // As in a LocalPlan, a value or a file has no dimensions here.
  Entry entry;
  // Set for a per-rank entry, whose key then repeats by ascending owner, among other keys.
  std::optional<int> owner;
  // Its shards are consecutive. A tied entry has none: its target's hold its data.
  uint32_t first_shard = 0;
  uint32_t shard_count = 0;
  // The key sets that have it, ascending. Empty if all do, and for a per-rank entry.
  std::vector<uint32_t> key_sets = {};

  // Ranks described this key differently, as Entry::may_differ lets them. Each rank's copy is
  // stored as a per-rank entry, and is shown to readers as a replica that differs.
  bool is_uneven() const { return entry.per_rank && entry.may_differ; }
};

// Immutable and thread-safe.
class Layout {
 public:
  // Ranks that hold the same keys share a key set, and sets are numbered as they first appear.
  // `rank_key_sets` has each rank's, or is empty if there is only one.
  Layout(int world_size, std::vector<LayoutEntry> entries, ShardList shards,
         std::vector<int> writers, std::vector<uint32_t> rank_key_sets);

  // Checks everything that the other methods rely on, down to the tilings. Otherwise DATA_LOSS.
  static absl::StatusOr<std::shared_ptr<const Layout>> Decode(std::string_view encoded);
  std::string Encode() const;

  int world_size() const { return world_size_; }
  const std::vector<LayoutEntry>& entries() const { return entries_; }
  uint32_t shard_count() const { return shards_.size(); }
  EntryBox shard(uint32_t number) const { return shards_[number]; }
  // The rank that was assigned to write a shard.
  int WriterOf(uint32_t shard) const { return writers_[shard]; }
  const Entry& EntryOf(uint32_t shard) const { return entries_[shards_[shard].entry].entry; }
  int64_t MemoryBytes() const;

  // `owner` is set for a per-rank entry, and only then.
  std::optional<uint32_t> Find(std::string_view key, std::optional<int> owner) const;

  // Whether no earlier entry has this one's key.
  bool IsFirstOfKey(uint32_t entry) const;
  // A per-rank key counts once.
  size_t CountKeys() const;

  // If only some ranks held an entry, one of them: `preferred` if it did, or else the lowest.
  std::optional<int> Holder(uint32_t entry, std::optional<int> preferred) const;

  // The entry that a rank reads under the key of an uneven one: its own, or else the lowest rank's.
  uint32_t CopyFor(uint32_t entry, std::optional<int> rank) const;

  // The entry whose shards hold this one's data: itself, unless it is tied.
  const LayoutEntry& Stored(uint32_t entry) const;

  // Calls `visit` with each of a tensor's shards that overlaps `box`, and the overlap. Costs the
  // logarithm of the tensor's shards, plus those that share a slab with the box.
  void ForEachOverlap(const LayoutEntry& tensor, const Box& box,
                      absl::FunctionRef<void(uint32_t shard, const Box& overlap)> visit) const;

 private:
  // A tensor's shards by their offset in the dimension where they have the most distinct ones.
  struct Sweep {
    size_t dim = 0;
    std::vector<uint32_t> shards;
    // The furthest end of any shard up to each position.
    std::vector<int64_t> reach;
  };
  Sweep MakeSweep(const LayoutEntry& tensor) const;
  absl::Status Validate() const;

  int world_size_;
  std::vector<LayoutEntry> entries_;
  ShardList shards_;
  std::vector<int> writers_;
  std::vector<uint32_t> rank_key_sets_;
  std::vector<int> lowest_ranks_;  // Of each key set.
  absl::flat_hash_map<std::pair<std::string_view, int>, uint32_t> by_key_;
  absl::flat_hash_map<std::string_view, uint32_t> first_per_rank_;

  // By first shard, for the tensors with many. A layout that is only saved never needs them.
  mutable std::once_flag sweeps_made_;
  mutable absl::flat_hash_map<uint32_t, Sweep> sweeps_;
};

}  // namespace shardkeep::server
