#include "client/operations/distance.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/cast.h"
#include "common/numbers.h"

namespace shardkeep {
namespace {

template <typename Real>
Real Gap(Real a, Real b) {
  return a == b || (std::isnan(a) && std::isnan(b)) ? 0 : std::abs(a - b);
}

double Larger(double a, double b) { return a < b || std::isnan(b) ? b : a; }

// The usual case, a block at a time.
double MaxFloatDistance(DType a_dtype, Bytes a, DType b_dtype, Bytes b, double largest) {
  constexpr size_t kBlock = 1024;
  std::array<float, kBlock> x{};
  std::array<float, kBlock> y{};
  while (!a.empty()) {
    const size_t count = std::min<size_t>(kBlock, a.size() / ElementBytes(a_dtype));
    const auto take = [count](DType dtype, Bytes& bytes, std::span<float> numbers) {
      DecodeFloats(dtype, bytes.first(count * ElementBytes(dtype)), numbers.first(count));
      bytes = bytes.subspan(count * ElementBytes(dtype));
    };
    take(a_dtype, a, x);
    take(b_dtype, b, y);
    for (size_t i = 0; i < count; ++i) largest = Larger(largest, Gap<double>(x[i], y[i]));
  }
  return largest;
}

}  // namespace

std::optional<double> MaxDistance(DType a_dtype, Bytes a, DType b_dtype, Bytes b, double so_far) {
  if (FitsFloat(a_dtype) && FitsFloat(b_dtype)) {
    return MaxFloatDistance(a_dtype, a, b_dtype, b, so_far);
  }
  for (size_t i = 0; i < a.size() / ElementBytes(a_dtype); ++i) {
    const std::optional<Scalar> x = ScalarAt(a_dtype, a, i);
    const std::optional<Scalar> y = ScalarAt(b_dtype, b, i);
    if (!x || !y) return std::nullopt;
    const long double gap = std::hypot(Gap(x->real(), y->real()), Gap(x->imag(), y->imag()));
    so_far = Larger(so_far, static_cast<double>(gap));
  }
  return so_far;
}

}  // namespace shardkeep
