#include "client/formats/import/locate.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>

#include "client/formats/dcp_sharding.h"
#include "client/formats/import/rank_files.h"
#include "client/formats/input_file.h"
#include "client/formats/weights_name.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

using namespace std::string_view_literals;

constexpr char kPipelineFile[] = "model_index.json";

absl::StatusOr<Packing> PackingOfFile(const Path& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const std::string start, file.ReadText(0, 16));
  if (start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv) return Packing::kSafetensors;
  const bool is_zip = start.starts_with("PK\x03\x04");
  if (start.starts_with("PK") && path.extension() == ".npz") return Packing::kNpz;
  const bool is_old_torch_save = start.find("\x8a\x0a\x6c\xfc\x9c") != std::string::npos;
  if (is_zip || is_old_torch_save) return Packing::kTorch;
  // Its reader says best what is wrong with it.
  if (path.extension() == ".safetensors") return Packing::kSafetensors;
  if (start.empty()) return InFile(path, InvalidArgument("the file is empty"));
  return InFile(
      path, InvalidArgument("not a safetensors file, a .npz file or one written by torch.save"));
}

absl::StatusOr<Model> ModelInFile(const Path& path) {
  ASSIGN_OR_RETURN(const Packing packing, PackingOfFile(path));
  return Model{packing, path, {path}};
}

absl::StatusOr<Model> ModelOfIndex(const Path& index) {
  Model model{Packing::kSafetensors, index, {}, {index}};
  ASSIGN_OR_RETURN(model.weight_map, ReadIndex(index));
  std::set<std::string> names;
  for (const auto& [key, name] : model.weight_map) names.insert(name);
  for (const std::string& name : names) {
    if (!IsPresent(model.weight_files.emplace_back(index.parent_path() / name))) {
      return InFile(index, InvalidArgument("names {}, which is missing", Quote(name)));
    }
    if (!name.ends_with(".safetensors")) model.packing = Packing::kTorch;
  }
  return model;
}

// A library that saves one file over a sharded model deletes the shards, but not their index.
bool IsOrphan(const Path& index) {
  const absl::StatusOr<WeightMap> weight_map = ReadIndex(index);
  return weight_map.ok() && std::ranges::none_of(*weight_map, [&](const auto& item) {
           return IsPresent(index.parent_path() / item.second);
         });
}

// The files of one folder, and the ways to find a model among them.
class Shelf {
 public:
  static absl::StatusOr<Shelf> Read(const Path& folder) {
    ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(folder));
    std::erase_if(names, [](const std::string& name) { return name.starts_with("._"); });  // macOS.
    return Shelf(folder, std::move(names));
  }

  // The ways are in order of how sure each is.
  absl::StatusOr<std::optional<Model>> FindModel() const {
    if (const auto path = Under({})) return Open(*path);
    if (Has(kRankFileGlob)) return Model{Packing::kRankSafetensors, folder_, Find(kRankFileGlob)};
    if (Has(".metadata") || Has("*.distcp")) {
      const char* metadata = Has(".metadata") ? ".metadata" : "__*.metadata";
      return Model{Packing::kDcp, folder_, Find("*.distcp"), Find(metadata)};
    }
    if (const auto path = Under({.stem = "pytorch_model", .extension = "bin"})) return Open(*path);
    if (const auto path = Likeliest("safetensors")) return Open(*path);
    if (Has("*.safetensors")) return std::nullopt;
    if (const auto path = Likeliest("bin")) return Open(*path);
    ASSIGN_OR_RETURN(std::vector<Path> ranks, FindRankFiles(folder_, names_));
    if (ranks.empty()) return std::nullopt;
    return Model{Packing::kRankTorch, folder_, std::move(ranks)};
  }

  const std::vector<std::string>& names() const { return names_; }
  bool Has(const std::string& glob) const { return !Find(glob).empty(); }

  std::vector<Path> Find(const std::string& glob) const {
    std::vector<Path> found;
    for (const std::string& name : names_) {
      if (MatchesGlob(glob, name)) found.push_back(folder_ / name);
    }
    return found;
  }

 private:
  Shelf(Path folder, std::vector<std::string> names)
      : folder_(std::move(folder)), names_(std::move(names)) {}

  static absl::StatusOr<Model> Open(const Path& path) {
    return path.extension() == ".json" ? ModelOfIndex(path) : ModelInFile(path);
  }

  // The index or the one file that has `name`. A save can leave the other form of an earlier one
  // behind. Then transformers loads the file and diffusers the index, so an import does the same.
  std::optional<Path> Under(const WeightsName& name) const {
    const bool has_single = std::ranges::binary_search(names_, name.Single());
    const Path index = folder_ / name.Index();
    const bool has_index = std::ranges::binary_search(names_, name.Index());
    if (has_single && (!has_index || name.Family() == "model" || IsOrphan(index))) {
      return folder_ / name.Single();
    }
    return has_index ? std::optional(index) : std::nullopt;
  }

  // Weights under another library's name, such as an adapter's, if there is no doubt. An index
  // comes before a file, then a stem that ends in "model" before others, and no variant before one.
  std::optional<Path> Likeliest(std::string_view extension) const {
    struct Candidate {
      std::tuple<bool, bool, bool> doubts;
      WeightsName name;
      Path path;
    };
    std::vector<Candidate> candidates;
    bool has_shards = false;
    for (const std::string& file : names_) {
      const std::optional<WeightsName> name = WeightsName::Parse(file);
      if (!name || name->extension != extension) continue;
      const bool is_model = name->stem.ends_with("model");
      // Anything may be a .bin file, from an optimizer to another runtime's model.
      if (extension == "bin" && !(is_model && (name->is_index || IsTorchFile(file)))) continue;
      has_shards |= name->is_shard && name->variant.empty();
      if (name->is_shard) continue;
      const bool is_plain_index = name->is_index && name->variant.empty();
      candidates.push_back({{!is_plain_index, !is_model, !name->variant.empty()}, *name, file});
    }
    if (candidates.empty()) return std::nullopt;
    const Candidate& best = *std::ranges::min_element(candidates, {}, &Candidate::doubts);
    const bool has_rival = std::ranges::any_of(candidates, [&](const Candidate& other) {
      return other.doubts == best.doubts && other.name.stem != best.name.stem;
    });
    if (has_rival || (has_shards && !best.name.is_index)) return std::nullopt;
    return Under(best.name).value_or(folder_ / best.path);
  }

  bool IsTorchFile(const std::string& name) const {
    return PackingOfFile(folder_ / name).value_or(Packing::kNpz) == Packing::kTorch;
  }

  Path folder_;
  std::vector<std::string> names_;  // Sorted.
};

Located InFolder(const Path& folder, Model model) {
  Format format = IsLeftToPython(model.packing) ? Format::kTorch : Format::kHf;
  if (model.packing == Packing::kDcp) format = Format::kDcp;
  return {format, folder, {std::move(model)}};
}

absl::StatusOr<Located> LocateFile(const Path& path) {
  const std::string name = path.filename();
  if (path.extension() == ".json") {
    const Path folder = path.has_parent_path() ? path.parent_path() : ".";
    ASSIGN_OR_RETURN(Model model, ModelOfIndex(folder / name));
    return InFolder(folder, std::move(model));
  }
  if (path.extension() == ".distcp" || name == ".metadata" || MatchesGlob(kRankFileGlob, name)) {
    return InFile(path, InvalidArgument("only one part of a checkpoint; import its folder"));
  }
  ASSIGN_OR_RETURN(const Model model, ModelInFile(path));
  Located located{Format::kSafetensors, "", {model}};
  if (model.packing == Packing::kTorch) located.format = Format::kTorch;
  if (model.packing == Packing::kNpz) located.format = Format::kNpz;
  if (WeightsName::Parse(name).value_or(WeightsName()).is_shard) {
    located.notes.push_back(Quote(name) + " is one shard; import its folder for the whole model");
  }
  return located;
}

// A pipeline's parts become one state. Anything sharded by rank, as FSDP's checkpoints are, would
// not: the model and its optimizer are separate checkpoints, which nothing could load as one.
absl::StatusOr<Located> LocateInSubfolders(const Path& folder, const Shelf& shelf) {
  Located located{Format::kHf, folder, {}};
  std::vector<std::string> parts;
  std::vector<std::string> sharded;
  for (const std::string& name : shelf.names()) {
    const auto extends = [&](const std::string& part) { return name.starts_with(part + "."); };
    if (name.starts_with('.') || !IsFolder(folder / name) || std::ranges::any_of(parts, extends)) {
      continue;
    }
    ASSIGN_OR_RETURN(const Shelf inner, Shelf::Read(folder / name));
    ASSIGN_OR_RETURN(std::optional<Model> model, inner.FindModel());
    if (!model) continue;
    if (model->packing != Packing::kSafetensors && model->packing != Packing::kTorch) {
      sharded.push_back(name);
      continue;
    }
    model->subfolder = name + "/";
    located.models.push_back(*std::move(model));
    parts.push_back(name);
  }

  if (!parts.empty()) {
    if (shelf.Has(kPipelineFile)) return located;
    located.notes.push_back("the weights are in subfolders, whose names start their keys: " +
                            QuoteSome(parts));
  } else if (!sharded.empty()) {
    located.format = Format::kFiles;
    located.notes.push_back(fmt::format(
        "stored as files; to load or convert the tensors in {}, import that folder by itself",
        QuoteSome(sharded)));
  } else {
    return InFile(folder, InvalidArgument("neither a model folder nor a DCP checkpoint; to import "
                                          "one file, give its own path, and to store the folder as "
                                          "it is, pass --format files"));
  }
  return located;
}

absl::StatusOr<Located> LocateInFolder(const Path& folder) {
  ASSIGN_OR_RETURN(const Shelf shelf, Shelf::Read(folder));
  ASSIGN_OR_RETURN(std::optional<Model> model, shelf.FindModel());
  if (model) return InFolder(folder, *std::move(model));
  std::vector<std::string> unclaimed;
  for (const Path& path : shelf.Find("*.safetensors")) unclaimed.push_back(path.filename());
  if (unclaimed.empty() || shelf.Has(kPipelineFile)) return LocateInSubfolders(folder, shelf);
  return InFile(folder, InvalidArgument("no {} says what belongs to the model among {}; to store "
                                        "the folder as it is, pass --format files",
                                        kIndexFile, QuoteSome(unclaimed)));
}

}  // namespace

absl::StatusOr<Located> Locate(const Path& path) {
  return IsFolder(path) ? LocateInFolder(path) : LocateFile(path);
}

absl::Status CheckAgainstIndex(const Model& model, const std::map<std::string, Path>& file_of,
                               std::vector<std::string>& notes) {
  if (!model.has_hf_index()) return absl::OkStatus();
  for (const auto& [key, name] : model.weight_map) {
    const auto found = file_of.find(key);
    if (found == file_of.end() || found->second != model.path.parent_path() / name) {
      return InFile(model.path, InvalidArgument("places {} in {}, which does not hold it",
                                                Quote(key), Quote(name)));
    }
  }
  std::vector<std::string> unlisted;
  for (const auto& [key, file] : file_of) {
    if (!model.weight_map.contains(key)) unlisted.push_back(key);
  }
  if (!unlisted.empty()) {
    notes.push_back("imported keys that the index does not list: " + QuoteSome(unlisted));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::internal
