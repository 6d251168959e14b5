// One read of a load, and how its bytes reach their target.
#pragma once

#include "absl/functional/function_ref.h"
#include "client/rpc/call_monitor.h"
#include "common/delta.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep::internal {

struct PlannedRead {
  int64_t LengthBytes() const { return region.elements() * ElementBytes(target->dtype); }

  // Has `produce` fill and check the elements: in the target itself, if they lie densely there.
  absl::Status Fill(CallMonitor& monitor,
                    absl::FunctionRef<absl::Status(MutableBytes)> produce) const;
  // Applies a delta to what the target holds. False, with the elements undefined, unless that gives
  // `digest`.
  absl::StatusOr<bool> Patch(CallMonitor& monitor, const Delta& delta, const Digest& digest) const;

  const LoadTarget* target = nullptr;
  // The elements that it fills, counted from the target's first.
  Box region;
  v1::PieceRead* read = nullptr;
};

}  // namespace shardkeep::internal
