#include "client/operations/distance.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstring>

#include "client/formats/cast.h"

namespace shardkeep {
namespace {

// Wide enough to tell neighbouring 64-bit integers apart.
using Number = std::complex<long double>;

template <typename Stored>
Number Read(Bytes element) {
  Stored stored;
  std::memcpy(&stored, element.data(), sizeof stored);
  return Number(stored);
}

template <size_t kParts>
Number ReadFloats(DType dtype, Bytes element) {
  std::array<float, 2> parts{};
  DecodeFloats(dtype, element, std::span(parts).first(kParts));
  return {parts[0], parts[1]};
}

std::optional<Number> NumberAt(DType dtype, Bytes bytes, size_t index) {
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

template <typename Real>
Real Gap(Real a, Real b) {
  return a == b || (std::isnan(a) && std::isnan(b)) ? 0 : std::abs(a - b);
}

double Larger(double a, double b) { return a < b || std::isnan(b) ? b : a; }

bool FitsFloat(DType dtype) { return IsCastable(dtype) && dtype != DType::kFloat64; }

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
    const std::optional<Number> x = NumberAt(a_dtype, a, i);
    const std::optional<Number> y = NumberAt(b_dtype, b, i);
    if (!x || !y) return std::nullopt;
    const long double gap = std::hypot(Gap(x->real(), y->real()), Gap(x->imag(), y->imag()));
    so_far = Larger(so_far, static_cast<double>(gap));
  }
  return so_far;
}

}  // namespace shardkeep
