// A rank's state as a save sees it: a local plan, and the bytes behind each of its shards.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/local_plan.h"
#include "common/piece_cut.h"
#include "shardkeep/state.h"

namespace shardkeep::internal {

// Borrows the state. Thread-safe.
class HeldState {
 public:
  static absl::StatusOr<HeldState> Describe(std::span<const SaveEntry> state);

  const LocalPlan& plan() const { return plan_; }
  const Entry& EntryOf(uint32_t shard) const { return (*plan_.entries)[plan_.shards[shard].entry]; }
  int64_t LengthBytes(uint32_t shard) const;

  // Its pieces count from the shard's first element.
  PieceCut Cut(uint32_t shard, int64_t piece_bytes) const;

  // The caller's own memory, if `region` lies in it densely. Otherwise empty.
  Bytes Borrow(uint32_t shard, const Box& region) const;
  absl::Status Read(uint32_t shard, const Box& region, MutableBytes out) const;

  // For comparing replicas: of all of a value or a small tensor, and of a sample of a large one.
  absl::StatusOr<Digest> ReplicaDigest(uint32_t shard, MutableBytes scratch) const;

 private:
  LocalPlan plan_;
  std::vector<const SaveShard*> sources_;
};

}  // namespace shardkeep::internal
