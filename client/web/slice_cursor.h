// Finding the boxes behind a range of a file's bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "client/formats/portions.h"

namespace shardkeep::internal::web {

// Walks through slices in steps of a piece. They are cut as a save cuts a whole tensor, so the
// steps of a tensor that was not sharded are its stored pieces, and none of those is read twice.
class SliceCursor {
 public:
  // Starts at the step that holds byte `offset` of the slices.
  SliceCursor(std::span<const Slice> slices, int64_t offset, int64_t step_bytes = kPieceBytes);

  // How much of that first step comes before `offset`.
  int64_t lead_bytes() const { return lead_bytes_; }

  // The next steps: as many as fit in `max_bytes`, and at least one unless none is left.
  std::vector<Slice> Next(int64_t max_bytes);

 private:
  // Moves on to the next slice that has any bytes, if the current one has none left.
  void Settle();

  std::span<const Slice> slices_;
  const int64_t step_bytes_;
  // Of the first of `slices_`. Unset at the end.
  std::optional<PieceCut> cut_;
  int64_t step_ = 0;
  int64_t lead_bytes_;
};

}  // namespace shardkeep::internal::web
