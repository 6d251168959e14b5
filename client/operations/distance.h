// How far apart two runs of elements are.
#pragma once

#include <optional>

#include "common/bytes.h"
#include "shardkeep/dtype.h"

namespace shardkeep::internal {

// The largest |a[i] - b[i]| and `so_far`. Two NaNs, or two equal infinities, are 0 apart; a NaN and
// anything else are NaN apart, and that outranks every number. Nothing if a dtype's elements are
// not plain numbers. The two have equally many elements.
std::optional<double> MaxDistance(DType a_dtype, Bytes a, DType b_dtype, Bytes b,
                                  double so_far = 0);

}  // namespace shardkeep::internal
