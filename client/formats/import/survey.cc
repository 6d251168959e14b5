#include "client/formats/import/survey.h"

#include <algorithm>
#include <set>

#include "client/formats/import/folder_tree.h"
#include "client/formats/weights_name.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// Meta and Mistral publish their own form of a model beside the one for transformers.
bool IsPublishersCopy(const std::string& name) {
  return std::ranges::any_of(
      std::array{"consolidated*.safetensors*", "consolidated*.pth", "consolidated*.pt"},
      [&](const std::string& glob) {
        return MatchesGlob(glob, name) || MatchesGlob("original/" + glob, name);
      });
}

// Whether a file, named from the model's folder, is by its name the same weights once more. It
// would be stale beside weights that are trained or converted, and a loader might prefer it. A
// variant is no copy, since "ema" names other numbers, but it may have copies of its own.
bool IsSecondCopy(const std::string& file, const Model& model) {
  const std::optional<WeightsName> own = WeightsName::Parse(model.path.filename().native());
  if (!own) return false;
  if (own->Family() == "model" && IsPublishersCopy(file)) return true;
  const std::optional<WeightsName> name = WeightsName::Parse(file);
  if (!name || name->Family() != own->Family()) return false;
  if (name->variant == own->variant) return true;
  const Path folder = model.path.parent_path();
  return !name->is_safetensors() && (IsPresent(folder / name->AsSafetensors().Single()) ||
                                     IsPresent(folder / name->AsSafetensors().Index()));
}

// Removes from `files` the model's own, and their second copies.
void SetModelAside(const Model& model, Survey& survey, std::vector<std::string>& files) {
  std::set<Path> own(model.weight_files.begin(), model.weight_files.end());
  own.insert(model.index_files.begin(), model.index_files.end());
  std::vector<std::string> copies;
  std::erase_if(files, [&](const std::string& name) {
    if (own.contains(survey.folder / name)) return true;
    if (!name.starts_with(model.subfolder)) return false;
    if (!IsSecondCopy(name.substr(model.subfolder.size()), model)) return false;
    copies.push_back(name);
    return true;
  });
  if (copies.empty()) return;
  survey.notes.push_back(
      fmt::format("ignored {}: {}; only the format files keeps such second copies",
                  model.has_hf_index() ? "weights that the index does not list" : "other weights",
                  QuoteSome(copies, copies.size())));
}

absl::Status Attach(const std::vector<std::string>& names, Survey& survey) {
  std::vector<std::string> pointers;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(InputFile file, InputFile::OpenAsItIs(survey.folder / name));
    if (file.is_lfs_pointer()) {
      // A clone often leaves out the weights that it has no use for, but a model needs the others.
      const bool is_needed = !Path(name).has_parent_path() && !LooksLikeWeights(name);
      if (is_needed && !survey.models.empty()) return InputFile::Open(file.path()).status();
      pointers.push_back(name);
    }
    survey.attachments.push_back({name, std::move(file)});
  }
  if (!pointers.empty()) {
    survey.notes.push_back("kept Git LFS pointers, and not the contents that they stand for: " +
                           QuoteSome(pointers));
  }
  return absl::OkStatus();
}

}  // namespace

bool Survey::NeedsPython() const {
  return std::ranges::any_of(models, IsLeftToPython, &Model::packing);
}

absl::StatusOr<Survey> SurveyPath(const Path& path, bool as_files) {
  RETURN_IF_ERROR(CheckLocal(path));
  Survey survey{{Format::kFiles, path, {}}};
  if (as_files && !IsFolder(path)) {
    survey.folder = path.parent_path();
    RETURN_IF_ERROR(InFile(path, ValidateFileName(path.filename().native())));
    RETURN_IF_ERROR(Attach({path.filename()}, survey));
    return survey;
  }
  if (!as_files) {
    ASSIGN_OR_RETURN(static_cast<Located&>(survey), Locate(path));
    if (survey.folder.empty()) return survey;
  }

  ASSIGN_OR_RETURN(FolderTree tree, ListTree(survey.folder, /*skip_caches=*/!as_files));
  if (tree.files.empty()) return InFile(path, InvalidArgument("the folder holds no files"));
  survey.empty_folders = std::move(tree.empty_folders);
  survey.notes.insert(survey.notes.end(), tree.notes.begin(), tree.notes.end());
  for (const Model& model : survey.models) SetModelAside(model, survey, tree.files);
  RETURN_IF_ERROR(Attach(tree.files, survey));
  return survey;
}

}  // namespace shardkeep::internal
