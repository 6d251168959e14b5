#include "common/numbers.h"

#include <array>
#include <cstring>

#include "common/cast.h"

namespace shardkeep {
namespace {

template <typename Stored>
Scalar Read(Bytes element) {
  Stored stored;
  std::memcpy(&stored, element.data(), sizeof stored);
  return Scalar(stored);
}

template <size_t kParts>
Scalar ReadFloats(DType dtype, Bytes element) {
  std::array<float, 2> parts{};
  DecodeFloats(dtype, element, std::span(parts).first(kParts));
  return {parts[0], parts[1]};
}

}  // namespace

std::optional<Scalar> ScalarAt(DType dtype, Bytes bytes, size_t index) {
  const Bytes element = bytes.subspan(index * ElementBytes(dtype), ElementBytes(dtype));
  switch (dtype) {
    case DType::kBool:
    case DType::kUint8:
      return Read<uint8_t>(element);
    case DType::kUint16:
      return Read<uint16_t>(element);
    case DType::kUint32:
      return Read<uint32_t>(element);
    case DType::kUint64:
      return Read<uint64_t>(element);
    case DType::kInt8:
      return Read<int8_t>(element);
    case DType::kInt16:
      return Read<int16_t>(element);
    case DType::kInt32:
      return Read<int32_t>(element);
    case DType::kInt64:
      return Read<int64_t>(element);
    case DType::kFloat64:
      return Read<double>(element);
    case DType::kComplex32:
      return ReadFloats<2>(DType::kFloat16, element);
    case DType::kComplex64:
      return ReadFloats<2>(DType::kFloat32, element);
    case DType::kComplex128:
      return Read<std::complex<double>>(element);
    default:
      return IsCastable(dtype) ? std::optional(ReadFloats<1>(dtype, element)) : std::nullopt;
  }
}

bool FitsFloat(DType dtype) { return IsCastable(dtype) && dtype != DType::kFloat64; }

}  // namespace shardkeep
