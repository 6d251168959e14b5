#include "client/formats/format.h"

#include <algorithm>
#include <array>
#include <system_error>

#include "client/formats/dcp_sharding.h"
#include "client/formats/hf_index.h"
#include "client/formats/input_file.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

using namespace std::string_view_literals;

constexpr std::array kFormatNames = {"safetensors"sv, "hf"sv, "torch"sv, "dcp"sv, "npz"sv};

absl::StatusOr<Format> FormatOfFile(const Path& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const std::string start, file.ReadText(0, 16));
  if (start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv) return Format::kSafetensors;
  const bool is_zip = start.starts_with("PK\x03\x04");
  if (start.starts_with("PK") && path.extension() == ".npz") return Format::kNpz;
  const bool is_old_torch_save = start.find("\x8a\x0a\x6c\xfc\x9c") != std::string::npos;
  if (is_zip || is_old_torch_save) return Format::kTorch;
  // Its reader says best what is wrong with it.
  if (path.extension() == ".safetensors") return Format::kSafetensors;
  if (start.empty()) return InFile(path, InvalidArgument("the file is empty"));
  return InFile(
      path, InvalidArgument("not a safetensors file, a .npz file or one written by torch.save"));
}

absl::StatusOr<Located> LocateByIndex(const Path& index) {
  ASSIGN_OR_RETURN(const WeightMap weight_map, ReadIndex(index));
  const bool all_safetensors = std::ranges::all_of(
      weight_map, [](const auto& item) { return item.second.ends_with(".safetensors"); });
  return Located{all_safetensors ? Format::kHf : Format::kTorch, index,
                 index.has_parent_path() ? index.parent_path() : "."};
}

// When transformers saves one file over a sharded model, it deletes the shards but not their index.
bool IsOrphan(const Path& index) {
  const absl::StatusOr<WeightMap> weight_map = ReadIndex(index);
  return weight_map.ok() && std::ranges::none_of(*weight_map, [&](const auto& item) {
           std::error_code error;
           return std::filesystem::exists(index.parent_path() / item.second, error);
         });
}

absl::StatusOr<Located> LocateFile(const Path& path) {
  if (path.extension() == ".json") return LocateByIndex(path);
  if (path.extension() == ".distcp" || path.filename() == ".metadata" ||
      MatchesGlob(kRankFileGlob, path.filename())) {
    return InFile(path, InvalidArgument("only one part of a checkpoint; import its folder"));
  }
  ASSIGN_OR_RETURN(const Format format, FormatOfFile(path));
  return Located{format, path};
}

absl::StatusOr<Located> LocateInFolder(const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  const auto matching = [&](const std::string& glob) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
      return MatchesGlob(glob, name) && !name.starts_with("._");  // macOS leaves those.
    });
    return found;
  };
  const auto has = [&](const std::string& glob) { return !matching(glob).empty(); };
  const auto one_file = [&](const std::string& name) -> absl::StatusOr<Located> {
    ASSIGN_OR_RETURN(const Format format, FormatOfFile(folder / name));
    return Located{format == Format::kTorch ? format : Format::kHf, folder / name, folder};
  };

  if (has(kIndexFile) && !(has("model.safetensors") && IsOrphan(folder / kIndexFile))) {
    return LocateByIndex(folder / kIndexFile);
  }
  if (has("model.safetensors")) return one_file("model.safetensors");
  if (has(kRankFileGlob)) return Located{Format::kHf, folder, folder};
  if (has(".metadata") || has("*.distcp")) return Located{Format::kDcp, folder, folder};
  if (has("pytorch_model.bin.index.json")) {
    return LocateByIndex(folder / "pytorch_model.bin.index.json");
  }
  if (has("pytorch_model.bin")) return one_file("pytorch_model.bin");

  // Other libraries' folders, such as an adapter's, if there is no doubt.
  const std::vector<std::string> indexes = matching("*.safetensors.index.json");
  if (indexes.size() == 1) return LocateByIndex(folder / indexes.front());
  const std::vector<std::string> files = matching("*.safetensors");
  if (files.size() == 1 && !IsOneOfSeveral(files.front())) return one_file(files.front());
  if (files.empty()) {
    return InFile(folder, InvalidArgument("neither a model folder nor a DCP checkpoint; to import "
                                          "one file, give its own path"));
  }
  return InFile(folder, InvalidArgument("no {} says what belongs to the model among {}", kIndexFile,
                                        QuoteSome(files)));
}

}  // namespace

bool IsOneOfSeveral(const std::string& name) {
  return MatchesGlob("*-0*-of-0*.*", name) && !MatchesGlob("*-of-00001.*", name);
}

std::string_view FormatName(Format format) { return kFormatNames.at(static_cast<size_t>(format)); }

absl::StatusOr<Format> ParseFormat(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  if (found != kFormatNames.end() && name != FormatName(Format::kNpz))
    return static_cast<Format>(found - kFormatNames.begin());
  return InvalidArgument("unknown format {}: choose safetensors, hf, torch or dcp", Quote(name));
}

absl::StatusOr<Format> FormatForName(const Path& path) {
  const Path extension = path.extension();
  if (extension == ".safetensors") return Format::kSafetensors;
  if (extension == ".pt" || extension == ".pth" || extension == ".bin") return Format::kTorch;
  return InFile(path, InvalidArgument("give a format: safetensors, hf, torch or dcp"));
}

absl::StatusOr<Located> Locate(const Path& path) {
  RETURN_IF_ERROR(CheckLocal(path));
  std::error_code error;
  return std::filesystem::is_directory(path, error) ? LocateInFolder(path) : LocateFile(path);
}

}  // namespace shardkeep::internal
