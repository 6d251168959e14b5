#include "client/formats/model_folder.h"

#include <algorithm>
#include <array>
#include <set>
#include <system_error>

#include "client/formats/dcp_sharding.h"
#include "client/formats/input_file.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr int64_t kMaxAttachmentBytes = 64 * kMiB;
constexpr int64_t kMaxAttachmentsBytes = 256 * kMiB;

// Such files would be stale beside exported weights, and a loader might prefer them.
bool LooksLikeWeights(const std::string& name) {
  constexpr std::array kGlobs = {"*.safetensors", "*.bin",    "*.pt",          "*.pth",
                                 "*.ckpt",        "*.distcp", "*.h5",          "*.keras",
                                 "*.msgpack",     "*.onnx*",  "*.ot",          "*.gguf",
                                 "*.npz",         "*.tflite", "*.index*.json", "*.mlmodel"};
  return std::ranges::any_of(kGlobs, [&](const char* glob) { return MatchesGlob(glob, name); });
}

absl::Status FindWeightFiles(const Located& located, FolderSurvey& survey) {
  std::set<std::string> names;
  if (located.weights == located.folder) {
    ASSIGN_OR_RETURN(const std::vector<std::string> present, ListFolder(located.folder));
    for (const std::string& name : present) {
      const char* glob = located.format == Format::kDcp ? "*.distcp" : kRankFileGlob;
      if (MatchesGlob(glob, name)) names.insert(name);
    }
  } else if (located.is_index()) {
    ASSIGN_OR_RETURN(survey.weight_map, ReadIndex(located.weights));
    for (const auto& [key, name] : survey.weight_map) {
      std::error_code error;
      if (names.insert(name).second && !std::filesystem::exists(located.folder / name, error)) {
        return InFile(located.weights, InvalidArgument("names {}, which is missing", Quote(name)));
      }
    }
  } else {
    survey.weight_files.push_back(located.weights);
    if (const std::string name = located.weights.filename(); IsOneOfSeveral(name)) {
      survey.notes.push_back(Quote(name) + " is one shard; import its folder for the whole model");
    }
  }
  for (const std::string& name : names) survey.weight_files.push_back(located.folder / name);
  return absl::OkStatus();
}

absl::Status FindAttachments(const Located& located, FolderSurvey& survey) {
  std::set<Path> used(survey.weight_files.begin(), survey.weight_files.end());
  used.insert(located.folder / located.weights.filename());

  std::map<std::string_view, std::vector<std::string>> ignored;
  int64_t total_bytes = 0;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(located.folder));
  for (const std::string& name : names) {
    const Path path = located.folder / name;
    if (name.starts_with('.') || used.contains(path)) continue;
    if (std::error_code error; std::filesystem::is_directory(path, error)) {
      ignored["subfolders"].push_back(name);
      continue;
    }
    if (LooksLikeWeights(name)) {
      ignored[located.is_index() ? "weights that the index does not list" : "other weights"]
          .push_back(name);
      continue;
    }
    RETURN_IF_ERROR(InFile(located.folder, ValidateFileName(name)));
    ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    if (file.size_bytes() > kMaxAttachmentBytes) {
      ignored["files over 64 MiB"].push_back(name);
      continue;
    }
    total_bytes += file.size_bytes();
    RETURN_IF_ERROR(InFile(located.folder, CheckLimit("bytes in the files beside the weights",
                                                      total_bytes, kMaxAttachmentsBytes)));
    ASSIGN_OR_RETURN(survey.attachments[name], file.ReadText(0, kMaxAttachmentBytes));
  }
  for (const auto& [kind, files] : ignored) {
    survey.notes.push_back(fmt::format("ignored {}: {}", kind, QuoteSome(files)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FolderSurvey> SurveyFolder(const Located& located) {
  FolderSurvey survey;
  RETURN_IF_ERROR(FindWeightFiles(located, survey));
  if (located.folder.empty()) return survey;
  RETURN_IF_ERROR(FindAttachments(located, survey));
  const std::string name = located.weights.filename();
  if (located.format == Format::kHf && located.weights != located.folder && name != kIndexFile &&
      name != "model.safetensors") {
    survey.notes.push_back(fmt::format(
        "an hf export names its weights for transformers, and not {}; to choose their name, "
        "export them as safetensors",
        Quote(name)));
  }
  return survey;
}

absl::Status CheckAgainstIndex(const Located& located, const WeightMap& weight_map,
                               const std::map<std::string, Path>& file_of,
                               std::vector<std::string>& notes) {
  if (!located.is_index()) return absl::OkStatus();
  for (const auto& [key, name] : weight_map) {
    const auto found = file_of.find(key);
    if (found == file_of.end() || found->second != located.folder / name) {
      return InFile(located.weights, InvalidArgument("places {} in {}, which does not hold it",
                                                     Quote(key), Quote(name)));
    }
  }
  std::vector<std::string> unlisted;
  for (const auto& [key, file] : file_of) {
    if (!weight_map.contains(key)) unlisted.push_back(key);
  }
  if (!unlisted.empty()) {
    notes.push_back("imported keys that the index does not list: " + QuoteSome(unlisted));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::internal
