// The numbers that elements stand for.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "common/bytes.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

// Wide enough to tell neighbouring 64-bit integers apart.
using Scalar = std::complex<long double>;

// Nothing if the dtype is raw bits, packed or quantized.
std::optional<Scalar> ScalarAt(DType dtype, Bytes bytes, size_t index);

// Decodes elements a block at a time, far faster than ScalarAt.
class FloatBlocks {
 public:
  // How many floats hold an element exactly: 2 for packed float4, and 0 if none do.
  static int PerElement(DType dtype);

  // PerElement(dtype) is not 0.
  FloatBlocks(DType dtype, Bytes bytes) : dtype_(dtype), bytes_(bytes) {}

  // Empty at the end. Lasts until the next call.
  std::span<const float> Next();

 private:
  DType dtype_;
  Bytes bytes_;
  std::array<float, 1024> block_{};
};

// Statistics of any number of elements. A complex number counts as its magnitude, and elements that
// are not numbers do not count.
class Tally {
 public:
  void Add(DType dtype, Bytes bytes);

  int64_t nans() const { return nans_; }
  int64_t infinities() const { return infinities_; }
  int64_t finite() const { return finite_; }
  // Of the finite numbers, if there are any.
  double min() const { return min_; }
  double max() const { return max_; }
  double mean() const { return static_cast<double>(sum_ / finite_); }

 private:
  void AddBlock(std::span<const float> numbers);
  void AddNumber(double number);

  double min_ = std::numeric_limits<double>::infinity();
  double max_ = -std::numeric_limits<double>::infinity();
  long double sum_ = 0;
  int64_t finite_ = 0;
  int64_t nans_ = 0;
  int64_t infinities_ = 0;
};

}  // namespace shardkeep
