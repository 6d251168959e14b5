#include "client/formats/hf_index.h"

#include "client/formats/input_file.h"
#include "client/formats/json.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr int64_t kMaxIndexBytes = 256 * kMiB;

absl::StatusOr<WeightMap> ParseIndex(std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, Json::Parse(text));
  const Json::Object* members = json["weight_map"].object();
  if (members == nullptr) return InvalidArgument("not an index: it has no \"weight_map\" object");
  WeightMap weight_map;
  for (const auto& [key, file] : *members) {
    if (file.text() == nullptr) return InvalidArgument("{} is not mapped to a file", Quote(key));
    std::string_view name = *file.text();
    if (name.starts_with("./")) name.remove_prefix(2);
    RETURN_IF_ERROR(ValidateFileName(name));
    weight_map.emplace(key, name);
  }
  return weight_map;
}

}  // namespace

absl::StatusOr<WeightMap> ReadIndex(const Path& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  RETURN_IF_ERROR(InFile(path, CheckLimit("bytes in an index", file.size_bytes(), kMaxIndexBytes)));
  ASSIGN_OR_RETURN(const std::string text, file.ReadText(0, kMaxIndexBytes));
  return InFile(path, ParseIndex(text));
}

std::string EncodeIndex(const WeightMap& weight_map, int64_t total_bytes) {
  const Json index = Json::Object{{"metadata", Json::Object{{"total_size", total_bytes}}},
                                  {"weight_map", weight_map}};
  return index.Indented() + "\n";
}

}  // namespace shardkeep::internal
