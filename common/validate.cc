#include "common/validate.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep {
namespace {

absl::Status ValidateFields(const Entry& entry) {
  RETURN_IF_ERROR(CheckLimit("bytes in a key", entry.key.size(), kMaxKeyBytes));
  RETURN_IF_ERROR(CheckLimit("bytes in a key", entry.tied_to.size(), kMaxKeyBytes));
  RETURN_IF_ERROR(CheckLimit("bytes of nesting", entry.nesting.size(), kMaxNestingBytes));
  if (entry.kind < EntryKind::kTensor || entry.kind > EntryKind::kFile) {
    return InvalidArgument("unknown entry kind {}", static_cast<int>(entry.kind));
  }
  if (!entry.tied_to.empty() && (entry.kind != EntryKind::kTensor || entry.per_rank)) {
    return InvalidArgument("only a tensor that is not per-rank can be tied");
  }
  RETURN_IF_ERROR(DTypeFromNumber(static_cast<int>(entry.dtype)).status());
  return TensorBytes(entry.shape, ElementBytes(entry.dtype)).status();
}

}  // namespace

absl::StatusOr<int64_t> TensorBytes(const Dims& shape, int64_t element_bytes) {
  RETURN_IF_ERROR(CheckLimit("dimensions", shape.size(), kMaxDims));
  // A size of 0 does not excuse the others: they still make up strides.
  int64_t bytes = element_bytes;
  for (const int64_t size : shape) {
    if (size < 0) return InvalidArgument("shape {} has a negative size", ShapeToString(shape));
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      return InvalidArgument("shape {} holds more than 2^63 bytes", ShapeToString(shape));
    }
  }
  return std::ranges::find(shape, 0) == shape.end() ? bytes : 0;
}

absl::Status ValidateBox(const Box& box, const Dims& shape) {
  bool fits = box.offsets.size() == shape.size() && box.sizes.size() == shape.size();
  for (size_t d = 0; fits && d < shape.size(); ++d) {
    int64_t end = 0;
    fits = box.offsets[d] >= 0 && box.sizes[d] >= 0 && box.sizes[d] <= shape[d] &&
           !__builtin_add_overflow(box.offsets[d], box.sizes[d], &end) &&
           (end <= shape[d] || box.empty());
  }
  if (fits) return absl::OkStatus();
  return InvalidArgument("a box with offsets {} and sizes {} does not fit in shape {}",
                         Shorten(ShapeToString(box.offsets), 200),
                         Shorten(ShapeToString(box.sizes), 200), ShapeToString(shape));
}

absl::Status ValidateEntry(const Entry& entry) {
  if (entry.key.empty()) return InvalidArgument("an entry has an empty key");
  const absl::Status status = ValidateFields(entry);
  return status.ok() ? status : Annotate(status, Quote(entry.key));
}

bool KeepsDifferingReplicas(const Entry& entry) {
  return entry.kind != EntryKind::kTensor || entry.may_differ ||
         *TensorBytes(entry.shape, ElementBytes(entry.dtype)) <= kSmallTensorBytes;
}

}  // namespace shardkeep
