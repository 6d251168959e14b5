// The limits that client and server both enforce. docs/limits.md lists them for users.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"

namespace shardkeep {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

inline constexpr int64_t kMaxRanks = 1 << 20;
inline constexpr int64_t kMaxDims = 32;
inline constexpr int64_t kMaxNameBytes = 1024;  // Also of a job or a group.
inline constexpr int64_t kMaxKeyBytes = 4 * kKiB;
inline constexpr int64_t kMaxNestingBytes = 16 * kKiB;
inline constexpr int64_t kMaxLabels = 64;
inline constexpr int64_t kMaxLabelBytes = 1024;  // Of a label's name, and of its value.
inline constexpr int64_t kMaxTags = 64;          // Of one checkpoint.

// Of one checkpoint, and so of one rank's plan.
inline constexpr int64_t kMaxEntries = 1 << 22;
inline constexpr int64_t kMaxShards = 1 << 24;
inline constexpr int64_t kMaxPieces = 1 << 25;
inline constexpr int64_t kMaxPlanBytes = 512 * kMiB;

// Large enough that a piece's bookkeeping is noise, and small enough that it stays in the CPU's
// cache between being hashed and being sent.
inline constexpr int64_t kPieceBytes = 2 * kMiB;

// A frame is one message of pieces. With its headers it fits gRPC's default limit of 4 MiB.
inline constexpr int64_t kMaxFrameBytes = 3 * kMiB;
inline constexpr int64_t kMaxFramePieces = 4096;
// The older pieces that one read's delta may be made from.
inline constexpr int64_t kMaxHeldParts = 64;
inline constexpr int64_t kMaxMessageBytes = 4 * kMiB;
inline constexpr int64_t kPageBytes = 1 * kMiB;

inline constexpr int64_t kMaxPackBytes = 1 * kGiB;
inline constexpr int64_t kMaxPackPieces = 1 << 17;

// Of one server. A save counts until its late ranks have had their timeout.
inline constexpr int64_t kMaxOpenSaves = 1 << 14;
inline constexpr int64_t kMaxOpenLoads = 1 << 17;
inline constexpr int64_t kMaxFollowers = 1 << 16;
// Then a follower is told that there is no news, and asks again.
inline constexpr int64_t kLongestAwaitSeconds = 20;

// Replicas of a tensor up to this size may differ, and are then all kept.
inline constexpr int64_t kSmallTensorBytes = 64 * kKiB;

absl::Status LimitExceeded(std::string_view what, uint64_t actual, int64_t limit);

// `what` completes "too many ...", such as "bytes in a key".
inline absl::Status CheckLimit(std::string_view what, uint64_t actual, int64_t limit) {
  if (actual <= static_cast<uint64_t>(limit)) return absl::OkStatus();
  return LimitExceeded(what, actual, limit);
}

}  // namespace shardkeep
