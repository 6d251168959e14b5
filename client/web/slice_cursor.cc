#include "client/web/slice_cursor.h"

namespace shardkeep::internal::web {
namespace {

// Grows `box` by the step that follows it, if the two together are a box.
bool Extend(Box& box, const Box& next) {
  for (size_t dim = 0; dim < box.ndim(); ++dim) {
    if (box.offsets[dim] == next.offsets[dim]) continue;
    Box beside = box;
    beside.offsets[dim] = box.end(dim);
    beside.sizes[dim] = next.sizes[dim];
    if (beside != next) return false;
    box.sizes[dim] += next.sizes[dim];
    return true;
  }
  return false;
}

}  // namespace

SliceCursor::SliceCursor(std::span<const Slice> slices, int64_t offset, int64_t step_bytes)
    : slices_(slices), step_bytes_(step_bytes), lead_bytes_(offset) {
  for (; !slices_.empty() && slices_.front().bytes() <= lead_bytes_; slices_ = slices_.subspan(1)) {
    lead_bytes_ -= slices_.front().bytes();
  }
  Settle();
  while (cut_ && cut_->PieceBytes(step_) <= lead_bytes_) lead_bytes_ -= cut_->PieceBytes(step_++);
}

void SliceCursor::Settle() {
  if (cut_ && step_ < cut_->count()) return;
  if (cut_) slices_ = slices_.subspan(1);
  while (!slices_.empty() && slices_.front().box.empty()) slices_ = slices_.subspan(1);
  cut_.reset();
  step_ = 0;
  if (slices_.empty()) return;
  cut_.emplace(slices_.front().box, ElementBytes(slices_.front().dtype), step_bytes_);
}

std::vector<Slice> SliceCursor::Next(int64_t max_bytes) {
  std::vector<Slice> next;
  while (cut_ && (next.empty() || cut_->PieceBytes(step_) <= max_bytes)) {
    max_bytes -= cut_->PieceBytes(step_);
    const Box box = cut_->Piece(step_);
    // Fewer boxes share fewer of a sharded tensor's pieces.
    if (next.empty() || step_ == 0 || !Extend(next.back().box, box)) {
      next.emplace_back(slices_.front()).box = box;
    }
    ++step_;
    Settle();
  }
  return next;
}

}  // namespace shardkeep::internal::web
