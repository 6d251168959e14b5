#include "client/formats/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <tuple>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"

namespace shardkeep::internal {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The safetensors package's own limit.
constexpr char kMetadataKey[] = "__metadata__";

struct NamedDType {
  std::string_view name;
  DType dtype;
};

constexpr auto kDTypes = std::to_array<NamedDType>({
    {"BOOL", DType::kBool},
    {"U8", DType::kUint8},
    {"U16", DType::kUint16},
    {"U32", DType::kUint32},
    {"U64", DType::kUint64},
    {"I8", DType::kInt8},
    {"I16", DType::kInt16},
    {"I32", DType::kInt32},
    {"I64", DType::kInt64},
    {"F16", DType::kFloat16},
    {"BF16", DType::kBfloat16},
    {"F32", DType::kFloat32},
    {"F64", DType::kFloat64},
    {"C64", DType::kComplex64},
    {"F8_E4M3", DType::kFloat8E4m3fn},
    {"F8_E4M3FNUZ", DType::kFloat8E4m3fnuz},
    {"F8_E5M2", DType::kFloat8E5m2},
    {"F8_E5M2FNUZ", DType::kFloat8E5m2fnuz},
    {"F8_E8M0", DType::kFloat8E8m0fnu},
    {"F4", DType::kFloat4E2m1fnX2},
});

// A tensor and the half-open range of the body that it claims.
struct Claim {
  HeaderTensor tensor;
  int64_t begin = 0;
  int64_t end = 0;
};

absl::StatusOr<Claim> ParseClaim(const std::string& key, const Json& json) {
  const std::string* name = json["dtype"].text();
  std::optional<Dims> shape = DimsFromJson(json["shape"]);
  const std::optional<Dims> range = DimsFromJson(json["data_offsets"]);
  if (name == nullptr) return InvalidArgument("no dtype");
  if (!shape) return InvalidArgument("the shape is not a list of sizes");
  if (!range || range->size() != 2 || range->front() > range->back()) {
    return InvalidArgument("data_offsets {} are not a range of bytes",
                           Shorten(json["data_offsets"].Compact(), 100));
  }

  const auto* named = std::ranges::find(kDTypes, *name, &NamedDType::name);
  if (name->starts_with("F6_")) {
    return InvalidArgument(
        "{} packs four numbers in three bytes, which no dtype of PyTorch's or Shardkeep's does; to "
        "store the file as it is, pass --format files",
        Quote(*name));
  }
  if (named == kDTypes.end()) return InvalidArgument("unknown dtype {}", Quote(*name));
  if (named->dtype == DType::kFloat4E2m1fnX2) {
    if (shape->empty() || shape->back() % 2 != 0) {
      return InvalidArgument("the rows of F4 shape {} are not whole bytes", ShapeToString(*shape));
    }
    shape->back() /= 2;
  }
  ASSIGN_OR_RETURN(const int64_t bytes, TensorBytes(*shape, ElementBytes(named->dtype)));
  if (bytes != range->back() - range->front()) {
    return InvalidArgument("{} {} takes {} bytes, but data_offsets {} span {}", *name,
                           json["shape"].Compact(), bytes, ShapeToString(*range),
                           range->back() - range->front());
  }
  return Claim{{key, named->dtype, *std::move(shape)}, range->front(), range->back()};
}

// `claims` are sorted.
absl::Status ValidateCoverage(std::span<const Claim> claims, int64_t body_bytes) {
  const Claim* previous = nullptr;
  int64_t covered = 0;
  for (const Claim& claim : claims) {
    if (previous != nullptr && claim.begin < covered) {
      return InvalidArgument("the offsets of {} and {} overlap", Quote(previous->tensor.key),
                             Quote(claim.tensor.key));
    }
    if (claim.begin > body_bytes && claim.begin > covered) {
      return InvalidArgument("the offsets of {} are out of range: [{}, {}] in a body of {} bytes",
                             Quote(claim.tensor.key), claim.begin, claim.end, body_bytes);
    }
    if (claim.begin > covered) {
      return InvalidArgument("the offsets leave a gap: bytes {} to {}, before {}, are no tensor's",
                             covered, claim.begin, Quote(claim.tensor.key));
    }
    covered = claim.end;
    previous = &claim;
  }
  if (covered == body_bytes) return absl::OkStatus();
  return InvalidArgument("{}: the header describes {} bytes of tensors, but {} follow it",
                         covered > body_bytes ? "truncated" : "too long", covered, body_bytes);
}

absl::StatusOr<SafetensorsHeader> ParseHeader(std::string_view text, int64_t file_bytes) {
  const absl::StatusOr<Json> json = Json::Parse(text);
  if (!json.ok()) return Annotate(json.status(), "header");
  if (json->object() == nullptr) return InvalidArgument("the header is not a JSON object");

  SafetensorsHeader header;
  std::vector<Claim> claims;
  for (const auto& [key, value] : *json->object()) {
    if (key != kMetadataKey) {
      absl::StatusOr<Claim> claim = ParseClaim(key, value);
      if (!claim.ok()) return Annotate(claim.status(), Quote(key));
      claims.push_back(*std::move(claim));
    } else if (std::optional<Metadata> metadata = MetadataFromJson(value)) {
      header.metadata = *std::move(metadata);
    } else if (!value.is_null()) {
      return InvalidArgument("{} is not a map from text to text", kMetadataKey);
    }
  }

  const int64_t body_offset = kLengthBytes + std::ssize(text);
  std::ranges::sort(claims, {},
                    [](const Claim& c) { return std::tie(c.begin, c.end, c.tensor.key); });
  RETURN_IF_ERROR(ValidateCoverage(claims, file_bytes - body_offset));
  for (Claim& claim : claims) {
    claim.tensor.offset_bytes = body_offset + claim.begin;
    header.tensors.push_back(std::move(claim.tensor));
  }
  return header;
}

absl::Status ValidateHeaderLength(uint64_t length, int64_t file_bytes) {
  if (length > kMaxHeaderBytes) {
    return InvalidArgument(
        "oversized header, or not a safetensors file: it claims {} bytes, and the limit is {}",
        length, kMaxHeaderBytes);
  }
  if (std::cmp_greater(length + kLengthBytes, file_bytes)) {
    return InvalidArgument("truncated header: it needs {} bytes, but the file has {}",
                           length + kLengthBytes, file_bytes);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const InputFile& file) {
  uint64_t length = 0;
  if (file.size_bytes() >= kLengthBytes) {
    RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(&length, 1))));
  }
  RETURN_IF_ERROR(InFile(file.path(), ValidateHeaderLength(length, file.size_bytes())));
  ASSIGN_OR_RETURN(const std::string text,
                   file.ReadText(kLengthBytes, static_cast<int64_t>(length)));
  return InFile(file.path(), ParseHeader(text, file.size_bytes()));
}

std::optional<std::string> WhyNotInSafetensors(std::string_view key, DType dtype,
                                               const Dims& shape) {
  if (key == kMetadataKey) return "safetensors reserves this key";
  if (std::ranges::find(kDTypes, dtype, &NamedDType::dtype) == kDTypes.end()) {
    return fmt::format("safetensors has no {}", DTypeName(dtype));
  }
  if (dtype == DType::kFloat4E2m1fnX2 &&
      (shape.empty() || shape.back() > std::numeric_limits<int64_t>::max() / 2)) {
    return "safetensors cannot describe a float4 tensor of this shape";
  }
  return std::nullopt;
}

absl::StatusOr<std::string> EncodeSafetensorsHeader(const SafetensorsHeader& header) {
  Json::Object members = {{kMetadataKey, header.metadata}};
  int64_t end = 0;
  for (const HeaderTensor& tensor : header.tensors) {
    CHECK(!WhyNotInSafetensors(tensor.key, tensor.dtype, tensor.shape));
    const int64_t begin = end;
    end += Box::Whole(tensor.shape).elements() * ElementBytes(tensor.dtype);
    Dims shape = tensor.shape;
    if (tensor.dtype == DType::kFloat4E2m1fnX2) shape.back() *= 2;
    members.emplace_back(
        tensor.key,
        Json::Object{{"dtype", std::ranges::find(kDTypes, tensor.dtype, &NamedDType::dtype)->name},
                     {"shape", Json::ArrayOf(shape)},
                     {"data_offsets", Json::Array{begin, end}}});
  }

  std::string text = Json(std::move(members)).Compact();
  text.append((8 - text.size() % 8) % 8, ' ');  // Aligns the body.
  RETURN_IF_ERROR(CheckLimit("bytes in one safetensors header", text.size(), kMaxHeaderBytes));
  const uint64_t length = text.size();
  return text.insert(0, AsText(std::as_bytes(std::span(&length, 1))));
}

std::optional<Metadata> MetadataFromJson(const Json& json) {
  if (json.object() == nullptr) return std::nullopt;
  Metadata metadata;
  for (const auto& [name, value] : *json.object()) {
    if (value.text() == nullptr) return std::nullopt;
    metadata.emplace(name, *value.text());
  }
  return metadata;
}

std::optional<Dims> DimsFromJson(const Json& json) {
  if (json.array() == nullptr) return std::nullopt;
  Dims dims;
  for (const Json& item : *json.array()) {
    if (item.integer() == nullptr || *item.integer() < 0) return std::nullopt;
    dims.push_back(*item.integer());
  }
  return dims;
}

}  // namespace shardkeep::internal
