// Converting between floating-point dtypes, with PyTorch's rounding.
#pragma once

#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/bytes.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

// float64, float32, float16, bfloat16 and the float8 family. PyTorch cannot convert float4 either.
bool IsCastable(DType dtype);

// A dtype to convert to: PyTorch's name, or bf16, fp16, fp32 or fp64.
absl::StatusOr<DType> ParseCastTarget(std::string_view name);

// Exact, except from float64. `bytes` need not be aligned.
void DecodeFloats(DType dtype, Bytes bytes, std::span<float> numbers);

// Rounds to the nearest value, ties to even, by way of float32 as PyTorch does. A NaN stays a NaN.
// Returns whether a finite number became infinite. `to` is a cast target other than `from`.
bool Cast(DType from, Bytes source, DType to, MutableBytes result);

}  // namespace shardkeep
