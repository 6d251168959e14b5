#include "shardkeep/dtype.h"

#include <algorithm>
#include <array>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep {
namespace {

struct Traits {
  std::string_view name;
  int64_t element_bytes;
};

// In the order of the enum, which starts at 1.
constexpr auto kTraits = std::to_array<Traits>({
    {"bool", 1},           {"uint8", 1},
    {"uint16", 2},         {"uint32", 4},
    {"uint64", 8},         {"int8", 1},
    {"int16", 2},          {"int32", 4},
    {"int64", 8},          {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"complex32", 4},
    {"complex64", 8},      {"complex128", 16},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1},
    {"bits8", 1},          {"bits16", 2},
    {"bits1x8", 1},        {"bits2x4", 1},
    {"bits4x2", 1},        {"uint1", 1},
    {"uint2", 1},          {"uint3", 1},
    {"uint4", 1},          {"uint5", 1},
    {"uint6", 1},          {"uint7", 1},
    {"int1", 1},           {"int2", 1},
    {"int3", 1},           {"int4", 1},
    {"int5", 1},           {"int6", 1},
    {"int7", 1},           {"qint8", 1},
    {"qint32", 4},         {"quint8", 1},
    {"quint4x2", 1},       {"quint2x4", 1},
    {"bcomplex32", 4},
});
static_assert(kTraits.size() == static_cast<size_t>(DType::kBcomplex32));

const Traits& TraitsOf(DType dtype) { return kTraits.at(static_cast<size_t>(dtype) - 1); }

}  // namespace

int64_t ElementBytes(DType dtype) { return TraitsOf(dtype).element_bytes; }

std::string_view DTypeName(DType dtype) { return TraitsOf(dtype).name; }

absl::StatusOr<DType> DTypeFromName(std::string_view name) {
  const auto* found = std::ranges::find(kTraits, name, &Traits::name);
  if (found == kTraits.end()) {
    return InvalidArgument("unknown dtype {}; to store such a tensor, view it as integers",
                           Quote(name));
  }
  return static_cast<DType>(found - kTraits.begin() + 1);
}

absl::StatusOr<DType> DTypeFromNumber(int number) {
  if (number < 1 || static_cast<size_t>(number) > kTraits.size()) {
    return InvalidArgument("unknown dtype number {}", number);
  }
  return static_cast<DType>(number);
}

}  // namespace shardkeep
