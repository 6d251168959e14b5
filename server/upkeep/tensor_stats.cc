#include "server/upkeep/tensor_stats.h"

#include <array>
#include <cmath>

#include "common/cast.h"
#include "common/limits.h"
#include "common/numbers.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep {
namespace {

class Tally {
 public:
  void Add(DType dtype, Bytes bytes) {
    const size_t element_bytes = ElementBytes(dtype);
    if (FitsFloat(dtype)) {
      for (std::array<float, 1024> block{}; !bytes.empty();) {
        const size_t count = std::min(block.size(), bytes.size() / element_bytes);
        DecodeFloats(dtype, bytes.first(count * element_bytes), std::span(block).first(count));
        for (size_t i = 0; i < count; ++i) Add(block[i]);
        bytes = bytes.subspan(count * element_bytes);
      }
      return;
    }
    const bool is_complex = dtype >= DType::kComplex32 && dtype <= DType::kComplex128;
    for (size_t i = 0; i < bytes.size() / element_bytes; ++i) {
      const std::optional<Scalar> number = ScalarAt(dtype, bytes, i);
      if (!number) return;
      // The magnitude of (inf, NaN) is inf, but the element is a NaN.
      const bool is_nan = std::isnan(number->real()) || std::isnan(number->imag());
      Add(is_nan ? NAN : static_cast<double>(is_complex ? std::abs(*number) : number->real()));
    }
  }

  void Fill(v1::TensorStats& stats) const {
    stats.set_nans(nans_);
    stats.set_infinities(infinities_);
    if (finite_ == 0) return;
    stats.set_min(min_);
    stats.set_max(max_);
    stats.set_mean(static_cast<double>(sum_ / finite_));
  }

 private:
  void Add(double number) {
    if (!std::isfinite(number)) {
      ++(std::isnan(number) ? nans_ : infinities_);
      return;
    }
    min_ = std::min(min_, number);
    max_ = std::max(max_, number);
    sum_ += number;
    ++finite_;
  }

  double min_ = INFINITY;
  double max_ = -INFINITY;
  long double sum_ = 0;
  int64_t finite_ = 0;
  int64_t nans_ = 0;
  int64_t infinities_ = 0;
};

}  // namespace

absl::StatusOr<v1::TensorStats> Summarise(const Manifest& manifest, uint32_t entry,
                                          PieceFinder& finder, const Pace& pace) {
  const LayoutEntry& tensor = manifest.layout().entries()[entry];
  const LayoutEntry& stored = manifest.layout().Stored(entry);
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  Tally tally;
  for (uint32_t i = 0; i < stored.shard_count; ++i) {
    for (const Piece& piece : manifest.PiecesOf(stored.first_shard + i)) {
      const absl::StatusOr<Bytes> bytes = finder.Read(piece, {scratch.get(), kPieceBytes});
      if (absl::IsDataLoss(bytes.status())) {
        return Error({Reason::kDamaged, {tensor.entry.key}}, "{}: {}", Quote(tensor.entry.key),
                     Message(bytes.status()));
      }
      RETURN_IF_ERROR(bytes.status());
      tally.Add(tensor.entry.dtype, *bytes);
      RETURN_IF_ERROR(pace(std::ssize(*bytes)));
    }
  }
  v1::TensorStats stats;
  stats.set_key(tensor.entry.key);
  if (tensor.owner) stats.set_owner(*tensor.owner);
  tally.Fill(stats);
  return stats;
}

}  // namespace shardkeep
