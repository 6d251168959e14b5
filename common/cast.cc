#include "common/cast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep {
namespace {

constexpr uint32_t kSignBit = 0x8000'0000;
constexpr uint32_t kInfinityBits = 0x7f80'0000;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

float FromBfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t ToBfloat16(float number) {
  const auto bits = std::bit_cast<uint32_t>(number);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return std::isnan(number) ? 0x7fc0 : rounded >> 16;
}

float FromFloat16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7fffU;
  uint32_t magnitude = (rest << 13) + ((127 - 15) << 23);
  if (rest >= 0x7c00) magnitude |= kInfinityBits;
  if (rest < 0x0400) magnitude = std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return std::bit_cast<float>(sign | magnitude);
}

uint16_t ToFloat16(float number) {
  const auto bits = std::bit_cast<uint32_t>(number);
  const uint32_t rest = bits & ~kSignBit;
  const float magnitude = std::fabs(number);
  uint32_t half = (rest - ((127 - 15) << 23) + 0x0fff + ((rest >> 13) & 1)) >> 13;
  // Next to 0.5, floats are 2^-24 apart like subnormal halves, so the addition does the rounding.
  if (magnitude < 0x1p-14F) half = std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff;
  if (magnitude >= 0x1p16F) half = 0x7c00;
  if (std::isnan(number)) half = 0x7e00;
  return ((bits & kSignBit) >> 16) | half;
}

// Reads a sign, an exponent and a mantissa, with no bit pattern set aside.
float FromMinifloat(uint8_t bits, int mantissa_bits, int bias) {
  const int exponent = (bits & 0x7f) >> mantissa_bits;
  const int mantissa = (bits & ((1 << mantissa_bits) - 1)) | (exponent > 0) << mantissa_bits;
  const float magnitude =
      std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

float FromFloat8(DType dtype, uint8_t bits) {
  switch (dtype) {
    case DType::kFloat8E4m3fn:
      return (bits & 0x7f) == 0x7f ? kNan : FromMinifloat(bits, 3, 7);
    case DType::kFloat8E4m3fnuz:
      return bits == 0x80 ? kNan : FromMinifloat(bits, 3, 8);
    case DType::kFloat8E5m2:
      return FromFloat16(bits << 8);
    case DType::kFloat8E5m2fnuz:
      return bits == 0x80 ? kNan : FromMinifloat(bits, 2, 16);
    default:
      CHECK(dtype == DType::kFloat8E8m0fnu);
      return bits == 0xff ? kNan : std::ldexp(1.0F, bits - 127);
  }
}

const std::array<float, 256>& Float8Table(DType dtype) {
  constexpr int kFirst = static_cast<int>(DType::kFloat8E4m3fn);
  static const auto kTables = [] {
    std::array<std::array<float, 256>, 5> tables{};
    for (size_t type = 0; type < tables.size(); ++type) {
      for (int bits = 0; bits < 256; ++bits) {
        tables[type][bits] = FromFloat8(static_cast<DType>(kFirst + type), bits);
      }
    }
    return tables;
  }();
  return kTables.at(static_cast<int>(dtype) - kFirst);
}

template <typename Stored>
Stored LoadAt(Bytes bytes, size_t index) {
  Stored stored;
  std::memcpy(&stored, bytes.data() + index * sizeof stored, sizeof stored);
  return stored;
}

template <typename Stored>
void Decode(Bytes bytes, std::span<float> numbers, auto decode) {
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = decode(LoadAt<Stored>(bytes, i));
}

// Returns whether a finite number was `limit` or more, which is where they round to infinity.
bool Encode(std::span<const float> numbers, MutableBytes bytes, float limit, auto encode) {
  int overflows = 0;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const auto stored = encode(numbers[i]);
    std::memcpy(bytes.data() + i * sizeof stored, &stored, sizeof stored);
    const float magnitude = std::fabs(numbers[i]);
    overflows += static_cast<int>(magnitude >= limit) & static_cast<int>(magnitude < kInfinity);
  }
  return overflows > 0;
}

bool EncodeFloats(std::span<const float> numbers, DType dtype, MutableBytes bytes) {
  switch (dtype) {
    case DType::kBfloat16:
      return Encode(numbers, bytes, 0x1.ffp127F, [](float x) { return ToBfloat16(x); });
    case DType::kFloat16:
      return Encode(numbers, bytes, 65520.0F, [](float x) { return ToFloat16(x); });
    case DType::kFloat32:
      return Encode(numbers, bytes, kInfinity, [](float x) { return x; });
    default:
      CHECK(dtype == DType::kFloat64);
      return Encode(numbers, bytes, kInfinity, [](float x) { return double{x}; });
  }
}

bool OverflowedFloat32(Bytes doubles, std::span<const float> numbers) {
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (std::isinf(numbers[i]) && std::isfinite(LoadAt<double>(doubles, i))) return true;
  }
  return false;
}

}  // namespace

bool IsCastable(DType dtype) {
  return (dtype >= DType::kFloat16 && dtype <= DType::kFloat64) ||
         (dtype >= DType::kFloat8E4m3fn && dtype <= DType::kFloat8E8m0fnu);
}

absl::StatusOr<DType> ParseCastTarget(std::string_view name) {
  if (name == "bf16" || name == "bfloat16") return DType::kBfloat16;
  if (name == "fp16" || name == "float16") return DType::kFloat16;
  if (name == "fp32" || name == "float32") return DType::kFloat32;
  if (name == "fp64" || name == "float64") return DType::kFloat64;
  return InvalidArgument("cannot convert to {}: choose bf16, fp16, fp32 or fp64", Quote(name));
}

void DecodeFloats(DType dtype, Bytes bytes, std::span<float> numbers) {
  CHECK(bytes.size() == numbers.size() * ElementBytes(dtype));
  switch (dtype) {
    case DType::kBfloat16:
      return Decode<uint16_t>(bytes, numbers, [](uint16_t x) { return FromBfloat16(x); });
    case DType::kFloat16:
      return Decode<uint16_t>(bytes, numbers, [](uint16_t x) { return FromFloat16(x); });
    case DType::kFloat32:
      return Decode<float>(bytes, numbers, [](float x) { return x; });
    case DType::kFloat64:
      return Decode<double>(bytes, numbers, [](double x) { return static_cast<float>(x); });
    default:
      const std::array<float, 256>& table = Float8Table(dtype);
      return Decode<uint8_t>(bytes, numbers, [&](uint8_t x) { return table[x]; });
  }
}

bool Cast(DType from, Bytes source, DType to, MutableBytes result) {
  const size_t from_bytes = ElementBytes(from);
  const size_t to_bytes = ElementBytes(to);
  const size_t count = source.size() / from_bytes;
  CHECK(from != to && result.size() == count * to_bytes);

  bool overflowed = false;
  std::array<float, 2048> block{};
  for (size_t done = 0; done < count; done += block.size()) {
    const auto numbers = std::span(block).first(std::min(block.size(), count - done));
    const Bytes bytes = source.subspan(done * from_bytes, numbers.size() * from_bytes);
    DecodeFloats(from, bytes, numbers);
    overflowed |= from == DType::kFloat64 && OverflowedFloat32(bytes, numbers);
    overflowed |= EncodeFloats(numbers, to, result.subspan(done * to_bytes));
  }
  return overflowed;
}

}  // namespace shardkeep
