// The header of a safetensors file.
//
// A file is the header's length as 8 little-endian bytes, the header, then the body. The header is
// a JSON object: each tensor's dtype, shape and byte range in the body, and text under
// "__metadata__". The ranges cover the body exactly. Elements are row-major and little-endian.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/input_file.h"
#include "client/formats/json.h"
#include "shardkeep/box.h"
#include "shardkeep/dtype.h"

namespace shardkeep::internal {

using Metadata = std::map<std::string, std::string>;

// A checkpoint keeps the metadata that it was imported with as an attached file of this name, in
// the model's folder.
inline constexpr char kMetadataFile[] = ".safetensors-metadata.json";

struct HeaderTensor {
  std::string key;
  DType dtype = DType::kUint8;
  // As PyTorch counts it, where one float4 element is two of the format's.
  Dims shape;
  // From the start of the file.
  int64_t offset_bytes = 0;
};

struct SafetensorsHeader {
  // In the order of their bytes.
  std::vector<HeaderTensor> tensors;
  Metadata metadata;
};

// Refuses what the safetensors package refuses, and duplicate keys. Errors name the file.
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const InputFile& file);

// Why the format cannot hold such a tensor, or nothing if it can.
std::optional<std::string> WhyNotInSafetensors(std::string_view key, DType dtype,
                                               const Dims& shape);

// All that comes before the body, for tensors that the format can hold and that follow one another
// in the given order. Their `offset_bytes` are ignored.
absl::StatusOr<std::string> EncodeSafetensorsHeader(const SafetensorsHeader& header);

// Nothing unless `json` is an object of strings.
std::optional<Metadata> MetadataFromJson(const Json& json);
// Nothing unless `json` is an array of integers that are not negative.
std::optional<Dims> DimsFromJson(const Json& json);

}  // namespace shardkeep::internal
