#include "client/operations/distance.h"

#include <cmath>

#include "common/numbers.h"

namespace shardkeep::internal {
namespace {

template <typename Real>
Real Gap(Real a, Real b) {
  return a == b || (std::isnan(a) && std::isnan(b)) ? 0 : std::abs(a - b);
}

double Larger(double a, double b) { return a < b || std::isnan(b) ? b : a; }

// The usual case.
double MaxFloatDistance(FloatBlocks a, FloatBlocks b, double largest) {
  for (auto x = a.Next(), y = b.Next(); !x.empty(); x = a.Next(), y = b.Next()) {
    for (size_t i = 0; i < x.size(); ++i) largest = Larger(largest, Gap<double>(x[i], y[i]));
  }
  return largest;
}

}  // namespace

std::optional<double> MaxDistance(DType a_dtype, Bytes a, DType b_dtype, Bytes b, double so_far) {
  if (const int floats = FloatBlocks::PerElement(a_dtype);
      floats > 0 && floats == FloatBlocks::PerElement(b_dtype)) {
    return MaxFloatDistance({a_dtype, a}, {b_dtype, b}, so_far);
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

}  // namespace shardkeep::internal
