// Element types. Shardkeep moves elements without interpreting them, so a type is a name and a
// size.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"

namespace shardkeep {

// Every PyTorch dtype. The numbers are those of the wire API and the stored format.
enum class DType : uint8_t {
  kBool = 1,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kFloat8E4m3fn,
  kFloat8E4m3fnuz,
  kFloat8E5m2,
  kFloat8E5m2fnuz,
  kFloat8E8m0fnu,
  // One element is a byte that holds two numbers, as in PyTorch.
  kFloat4E2m1fnX2,
  kBits8,
  kBits16,
  kBits1x8,
  kBits2x4,
  kBits4x2,
  // PyTorch gives each of these sub-byte integers a byte of its own.
  kUint1,
  kUint2,
  kUint3,
  kUint4,
  kUint5,
  kUint6,
  kUint7,
  kInt1,
  kInt2,
  kInt3,
  kInt4,
  kInt5,
  kInt6,
  kInt7,
  // The integers of a quantized tensor, without its scales.
  kQint8,
  kQint32,
  kQuint8,
  kQuint4x2,
  kQuint2x4,
  // Two bfloat16 numbers.
  kBcomplex32,
};

int64_t ElementBytes(DType dtype);

// PyTorch's name without the "torch." prefix, such as "bfloat16".
std::string_view DTypeName(DType dtype);

// An unknown name or number is INVALID_ARGUMENT.
absl::StatusOr<DType> DTypeFromName(std::string_view name);
absl::StatusOr<DType> DTypeFromNumber(int number);

}  // namespace shardkeep
