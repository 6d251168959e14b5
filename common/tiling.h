// Whether boxes cover a tensor exactly once.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "shardkeep/box.h"

namespace shardkeep {

struct TilingFault {
  // Elements that no box covers, or that two do.
  Box region;
  // For an overlap, the indexes of two boxes that both hold `region`.
  std::optional<std::pair<size_t, size_t>> overlap = {};
};

// The order that FindTilingFault expects: by offset and size in the first dimension, then in the
// second, and so on.
bool TileOrder(const Box& a, const Box& b);

// One place where `boxes` fail to tile a tensor of `shape`, or nothing if they tile it. The boxes
// are valid for the shape and not empty.
//
// Grids and other nested slabs in TileOrder take one pass. Any other arrangement is still judged
// exactly, in about n log n steps; one contrived to take far more is refused as past a limit.
absl::StatusOr<std::optional<TilingFault>> FindTilingFault(const Dims& shape,
                                                           std::span<const Box* const> boxes);

}  // namespace shardkeep
