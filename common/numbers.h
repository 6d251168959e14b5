// The numbers that elements stand for.
#pragma once

#include <complex>
#include <cstddef>
#include <optional>

#include "common/bytes.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

// Wide enough to tell neighbouring 64-bit integers apart.
using Scalar = std::complex<long double>;

// Nothing if the dtype is raw bits, packed or quantized.
std::optional<Scalar> ScalarAt(DType dtype, Bytes bytes, size_t index);

// Whether DecodeFloats, which is far faster, is exact for this dtype.
bool FitsFloat(DType dtype);

}  // namespace shardkeep
