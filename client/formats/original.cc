#include "client/formats/original.h"

#include "absl/container/flat_hash_map.h"
#include "client/formats/json.h"
#include "client/formats/safetensors.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"

namespace shardkeep::internal {
namespace {

constexpr int64_t kOriginalVersion = 1;

Json StretchJson(const Stretch& stretch) {
  if (stretch.key.empty()) return Json::Array{Json(stretch.rest_bytes)};
  return Json::Array{stretch.rest_bytes, stretch.key, Json::ArrayOf(stretch.box.offsets),
                     Json::ArrayOf(stretch.box.sizes)};
}

Json OriginalFileJson(const OriginalFile& file) {
  return Json::Object{{"name", file.name},
                      {"stretches", Json::ArrayOf(file.stretches, StretchJson)}};
}

Json OriginalModelJson(const OriginalModel& model) {
  return Json::Object{{"packing", PackingName(model.packing)},
                      {"subfolder", model.subfolder},
                      {"prefix", model.prefix},
                      {"files", Json::ArrayOf(model.files, OriginalFileJson)}};
}

absl::Status Malformed(std::string_view what) { return InvalidArgument("malformed {}", what); }

template <typename T>
absl::StatusOr<std::vector<T>> DecodeEach(const Json& json,
                                          absl::StatusOr<T> (*decode)(const Json&)) {
  if (json.array() == nullptr) return Malformed("list");
  std::vector<T> items;
  for (const Json& item : *json.array()) {
    ASSIGN_OR_RETURN(items.emplace_back(), decode(item));
  }
  return items;
}

absl::StatusOr<std::string> DecodeFileName(const Json& json) {
  if (json.text() == nullptr) return Malformed("name");
  RETURN_IF_ERROR(ValidateFileName(*json.text()));
  return *json.text();
}

absl::StatusOr<Stretch> DecodeStretch(const Json& json) {
  const Json::Array* fields = json.array();
  if (fields == nullptr || (fields->size() != 1 && fields->size() != 4)) {
    return Malformed("stretch");
  }
  const int64_t* rest_bytes = fields->front().integer();
  if (rest_bytes == nullptr || *rest_bytes < 0) return Malformed("stretch");
  if (fields->size() == 1) return Stretch{*rest_bytes};
  const std::string* key = fields->at(1).text();
  std::optional<Dims> offsets = DimsFromJson(fields->at(2));
  std::optional<Dims> sizes = DimsFromJson(fields->at(3));
  if (key == nullptr || !offsets || !sizes) return Malformed("stretch");
  return Stretch{*rest_bytes, *key, {*std::move(offsets), *std::move(sizes)}};
}

absl::StatusOr<OriginalFile> DecodeOriginalFile(const Json& json) {
  OriginalFile file;
  ASSIGN_OR_RETURN(file.name, DecodeFileName(json["name"]));
  ASSIGN_OR_RETURN(file.stretches, DecodeEach(json["stretches"], DecodeStretch));
  return file;
}

absl::StatusOr<OriginalModel> DecodeOriginalModel(const Json& json) {
  const std::string* packing = json["packing"].text();
  const std::string* subfolder = json["subfolder"].text();
  const std::string* prefix = json["prefix"].text();
  if (packing == nullptr || subfolder == nullptr || prefix == nullptr) return Malformed("model");
  if (!subfolder->empty() && !subfolder->ends_with('/')) return Malformed("subfolder");
  OriginalModel model{.subfolder = *subfolder, .prefix = *prefix, .files = {}};
  ASSIGN_OR_RETURN(model.packing, ParsePacking(*packing));
  ASSIGN_OR_RETURN(model.files, DecodeEach(json["files"], DecodeOriginalFile));
  if (model.files.empty()) return Malformed("model");
  RETURN_IF_ERROR(ValidateFileName(model.subfolder + model.files.back().name));
  return model;
}

// Hands out the slices of one file after another, since each takes the next part of the rest.
class Slicer {
 public:
  explicit Slicer(std::span<const StoredEntry> entries) {
    for (const StoredEntry& stored : entries) by_key_.emplace(stored.entry.key, &stored);
  }

  absl::StatusOr<std::vector<Slice>> Next(const OriginalFile& file) {
    std::vector<Slice> slices;
    for (const Stretch& stretch : file.stretches) {
      if (stretch.rest_bytes > 0) {
        RETURN_IF_ERROR(Add(kRestFile, {{rest_offset_bytes_}, {stretch.rest_bytes}}, slices));
        rest_offset_bytes_ += stretch.rest_bytes;
      }
      if (!stretch.key.empty()) RETURN_IF_ERROR(Add(stretch.key, stretch.box, slices));
    }
    return slices;
  }

 private:
  absl::Status Add(std::string_view key, const Box& box, std::vector<Slice>& slices) const {
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return InvalidArgument("{} is missing", Quote(key));
    const Entry& entry = found->second->entry;
    RETURN_IF_ERROR(Annotate(ValidateBox(box, entry.shape), Quote(key)));
    slices.push_back({found->second, box, entry.dtype});
    return absl::OkStatus();
  }

  absl::flat_hash_map<std::string_view, const StoredEntry*> by_key_;
  int64_t rest_offset_bytes_ = 0;
};

}  // namespace

std::string EncodeOriginal(const OriginalFolder& original) {
  const Json json = Json::Object{{"version", kOriginalVersion},
                                 {"models", Json::ArrayOf(original.models, OriginalModelJson)},
                                 {"empty_folders", Json::ArrayOf(original.empty_folders)},
                                 {"executables", Json::ArrayOf(original.executables)}};
  return json.Compact();
}

absl::StatusOr<OriginalFolder> DecodeOriginal(std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, Json::Parse(text));
  const int64_t* version = json["version"].integer();
  if (version == nullptr) return Malformed("version");
  if (*version != kOriginalVersion) {
    return InvalidArgument("has version {}; export it with a newer Shardkeep", *version);
  }
  OriginalFolder original;
  ASSIGN_OR_RETURN(original.models, DecodeEach(json["models"], DecodeOriginalModel));
  ASSIGN_OR_RETURN(original.empty_folders, DecodeEach(json["empty_folders"], DecodeFileName));
  ASSIGN_OR_RETURN(original.executables, DecodeEach(json["executables"], DecodeFileName));
  return original;
}

absl::StatusOr<OriginalSlices> SliceOriginal(const OriginalFolder& original,
                                             std::span<const StoredEntry> entries) {
  Slicer slicer(entries);
  OriginalSlices slices;
  for (const OriginalModel& model : original.models) {
    slices.emplace_back();
    for (const OriginalFile& file : model.files) {
      ASSIGN_OR_RETURN(slices.back().emplace_back(), slicer.Next(file));
    }
  }
  return slices;
}

}  // namespace shardkeep::internal
