#include "common/piece_cut.h"

#include <algorithm>

namespace shardkeep {

PieceCut::PieceCut(Box shard, int64_t element_bytes, int64_t piece_bytes)
    : shard_(std::move(shard)), slice_bytes_(element_bytes) {
  if (shard_.empty()) count_ = 0;
  if (shard_.empty() || shard_.ndim() == 0) return;
  for (dim_ = shard_.ndim() - 1; dim_ > 0 && slice_bytes_ * shard_.sizes[dim_] <= piece_bytes;
       --dim_) {
    slice_bytes_ *= shard_.sizes[dim_];
  }
  slices_per_piece_ = piece_bytes / slice_bytes_;
  pieces_per_row_ = (shard_.sizes[dim_] - 1) / slices_per_piece_ + 1;
  count_ = pieces_per_row_;
  for (size_t d = 0; d < dim_; ++d) count_ *= shard_.sizes[d];
}

int64_t PieceCut::SlicesIn(int64_t index) const {
  if (shard_.ndim() == 0) return 1;
  const int64_t before = index % pieces_per_row_ * slices_per_piece_;
  return std::min(slices_per_piece_, shard_.sizes[dim_] - before);
}

int64_t PieceCut::PieceBytes(int64_t index) const { return SlicesIn(index) * slice_bytes_; }

Box PieceCut::Piece(int64_t index) const {
  Box piece = shard_;
  if (piece.ndim() == 0) return piece;
  piece.offsets[dim_] += index % pieces_per_row_ * slices_per_piece_;
  piece.sizes[dim_] = SlicesIn(index);
  int64_t row = index / pieces_per_row_;
  for (size_t d = dim_; d-- > 0; row /= shard_.sizes[d]) {
    piece.offsets[d] += row % shard_.sizes[d];
    piece.sizes[d] = 1;
  }
  return piece;
}

std::pair<int64_t, int64_t> PieceCut::Spanning(const Box& region) const {
  if (shard_.ndim() == 0) return {0, 1};
  const auto piece_holding = [&](auto coordinate) {
    int64_t row = 0;
    for (size_t d = 0; d < dim_; ++d) {
      row = row * shard_.sizes[d] + (coordinate(d) - shard_.offsets[d]);
    }
    return row * pieces_per_row_ + (coordinate(dim_) - shard_.offsets[dim_]) / slices_per_piece_;
  };
  return {piece_holding([&](size_t d) { return region.offsets[d]; }),
          piece_holding([&](size_t d) { return region.end(d) - 1; }) + 1};
}

}  // namespace shardkeep
