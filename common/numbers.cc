#include "common/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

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

// The first number of a byte is in its low bits.
void DecodeFloat4(Bytes bytes, std::span<float> numbers) {
  constexpr std::array<float, 16> kValues = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                             -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = kValues[std::to_integer<size_t>(bytes[i / 2] >> (i % 2 * 4)) & 0xf];
  }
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
    case DType::kBcomplex32:
      return ReadFloats<2>(DType::kBfloat16, element);
    case DType::kComplex64:
      return ReadFloats<2>(DType::kFloat32, element);
    case DType::kComplex128:
      return Read<std::complex<double>>(element);
    default:
      return IsCastable(dtype) ? std::optional(ReadFloats<1>(dtype, element)) : std::nullopt;
  }
}

int FloatBlocks::PerElement(DType dtype) {
  if (dtype == DType::kFloat4E2m1fnX2) return 2;
  return IsCastable(dtype) && dtype != DType::kFloat64 ? 1 : 0;
}

std::span<const float> FloatBlocks::Next() {
  const size_t element_bytes = ElementBytes(dtype_);
  const size_t elements =
      std::min(block_.size() / PerElement(dtype_), bytes_.size() / element_bytes);
  const Bytes taken = bytes_.first(elements * element_bytes);
  bytes_ = bytes_.subspan(taken.size());
  const std::span<float> numbers = std::span(block_).first(elements * PerElement(dtype_));
  if (dtype_ == DType::kFloat4E2m1fnX2) {
    DecodeFloat4(taken, numbers);
  } else {
    DecodeFloats(dtype_, taken, numbers);
  }
  return numbers;
}

void Tally::Add(DType dtype, Bytes bytes) {
  if (FloatBlocks::PerElement(dtype) > 0) {
    FloatBlocks blocks(dtype, bytes);
    for (auto block = blocks.Next(); !block.empty(); block = blocks.Next()) AddBlock(block);
    return;
  }
  const bool is_complex =
      (dtype >= DType::kComplex32 && dtype <= DType::kComplex128) || dtype == DType::kBcomplex32;
  for (size_t i = 0; i < bytes.size() / ElementBytes(dtype); ++i) {
    const std::optional<Scalar> number = ScalarAt(dtype, bytes, i);
    if (!number) return;
    // The magnitude of (inf, NaN) is inf, but the element is a NaN.
    const bool is_nan = std::isnan(number->real()) || std::isnan(number->imag());
    AddNumber(is_nan ? NAN : static_cast<double>(is_complex ? std::abs(*number) : number->real()));
  }
}

void Tally::AddBlock(std::span<const float> numbers) {
  // Separate lanes vectorise, which one running result may not.
  constexpr size_t kLanes = 32;
  std::array<float, kLanes> least{};
  std::array<float, kLanes> most{};
  std::array<double, kLanes> sums{};
  least.fill(INFINITY);
  most.fill(-INFINITY);
  const size_t count = numbers.size() / kLanes * kLanes;
  for (size_t start = 0; start < count; start += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const float number = numbers[start + lane];
      least[lane] = number < least[lane] ? number : least[lane];
      most[lane] = number > most[lane] ? number : most[lane];
      sums[lane] += number;
    }
  }
  // So few floats cannot overflow a double: a finite sum means that all of them were finite.
  if (const double sum = std::accumulate(sums.begin(), sums.end(), 0.0); std::isfinite(sum)) {
    min_ = std::min<double>(min_, std::ranges::min(least));
    max_ = std::max<double>(max_, std::ranges::max(most));
    sum_ += sum;
    finite_ += static_cast<int64_t>(count);
    numbers = numbers.subspan(count);
  }
  for (const float number : numbers) AddNumber(number);
}

void Tally::AddNumber(double number) {
  if (!std::isfinite(number)) {
    ++(std::isnan(number) ? nans_ : infinities_);
    return;
  }
  min_ = std::min(min_, number);
  max_ = std::max(max_, number);
  sum_ += number;
  ++finite_;
}

}  // namespace shardkeep
