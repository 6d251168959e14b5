// The one way that a shard is cut into pieces. It is part of the wire API and the stored format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "shardkeep/box.h"

namespace shardkeep {

// Cuts along the outermost dimension whose single slices fit in `piece_bytes`, taking as many
// slices at a time as fit; the dimensions outside it are taken one index at a time. So each piece
// is both a box and a range of the shard's row-major bytes, and the pieces are in that order.
class PieceCut {
 public:
  // `piece_bytes` is at least `element_bytes`.
  PieceCut(Box shard, int64_t element_bytes, int64_t piece_bytes);

  // 0 for an empty shard.
  int64_t count() const { return count_; }

  // In the coordinates that the shard was given in.
  Box Piece(int64_t index) const;
  int64_t PieceBytes(int64_t index) const;

  // The half-open range of pieces from the one that holds the first element of `region` to the one
  // that holds its last. Some in between may miss it. `region` is in the shard, and not empty.
  std::pair<int64_t, int64_t> Spanning(const Box& region) const;

 private:
  int64_t SlicesIn(int64_t index) const;

  Box shard_;
  size_t dim_ = 0;
  int64_t slice_bytes_;
  int64_t slices_per_piece_ = 1;
  int64_t pieces_per_row_ = 1;  // For one index of the dimensions outside dim_.
  int64_t count_ = 1;
};

}  // namespace shardkeep
