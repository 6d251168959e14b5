#include "client/formats/export/outputs.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "client/formats/export/exported_model.h"
#include "client/formats/export/model_choice.h"
#include "client/formats/export/model_config.h"
#include "client/formats/export/rivals.h"
#include "client/formats/input_file.h"
#include "client/formats/original.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr char kAdapterStem[] = "adapter_model";
constexpr char kAdapterConfig[] = "adapter_config.json";
// Where verl keeps the configuration and the tokenizer, beside its per-rank files.
constexpr std::string_view kSettingsFolder = "huggingface/";

Output IndexOf(std::string name, const ExportPlan& plan) {
  WeightMap weight_map;
  int64_t total_bytes = 0;
  for (const PlannedFile& file : plan.files) {
    for (const HeaderTensor& tensor : file.header.tensors) weight_map[tensor.key] = file.name;
    total_bytes += BytesOf(file.slices);
  }
  return {std::move(name), EncodeIndex(weight_map, total_bytes)};
}

class OutputPlanner {
 public:
  OutputPlanner(Checkpoint& checkpoint, Path path, const ExportOptions& options)
      : checkpoint_(checkpoint),
        reader_(checkpoint, options.call),
        path_(std::move(path)),
        options_(options) {}

  absl::StatusOr<std::optional<Outputs>> Run() && {
    ASSIGN_OR_RETURN(selection_, Select(checkpoint_.entries(), options_.select));
    report().notes = selection_.notes;
    for (const StoredEntry* file : selection_.files) {
      attached_[file->entry.key] = {file->entry.key, "", {Slice::Whole(*file)}};
    }
    if (options_.format == Format::kSafetensors) {
      RETURN_IF_ERROR(PlanOneFile());
      return Finish();
    }
    ASSIGN_OR_RETURN(std::vector<ExportedModel> models, FindModels());
    if (options_.model_only) RETURN_IF_ERROR(KeepOnlyModels(models));
    if (options_.format == Format::kHf) {
      RETURN_IF_ERROR(PlanHf(models));
    } else if (options_.format == Format::kFiles) {
      RETURN_IF_ERROR(PlanFiles(models));
    } else {
      for (const ExportedModel& model : models) {
        if (!model.was(Packing::kDcp) || !model.is_unchanged) return std::nullopt;
        AddOriginalFiles(model);
        RETURN_IF_ERROR(StateRealDType(model));
      }
    }
    return Finish();
  }

 private:
  ExportReport& report() { return outputs_.report; }

  // Empty if the checkpoint has no record of that name.
  absl::StatusOr<std::string> ReadRecord(std::string_view name) {
    for (const StoredEntry& stored : checkpoint_.entries()) {
      if (stored.entry.key == name && IsRecord(stored.entry)) return reader_.LoadText(stored);
    }
    return "";
  }

  // None for a folder that was imported as files.
  absl::StatusOr<std::vector<ExportedModel>> FindModels() {
    ASSIGN_OR_RETURN(const std::string text, ReadRecord(kOriginalFile));
    if (text.empty()) return std::vector{ExportedModel{.selection = selection_}};
    ASSIGN_OR_RETURN(original_, InFile(kOriginalFile, DecodeOriginal(text)));
    return DivideAmongModels(selection_, original_, checkpoint_.entries());
  }

  absl::Status KeepOnlyModels(std::vector<ExportedModel>& models) {
    std::erase_if(attached_, [](const auto& file) { return IsOnlyForTraining(file.first); });
    original_.empty_folders.clear();
    // These hold a whole state. The other formats' loaders have told a folder's models apart.
    const auto is_state = [](const ExportedModel& it) {
      return it.original == nullptr || it.was(Packing::kDcp) || it.was(Packing::kNpz);
    };
    if (std::ranges::none_of(models, is_state)) {
      std::erase_if(models, [](const ExportedModel& it) {
        return IsOnlyForTraining(it.subfolder() + it.original->files.back().name);
      });
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::string record, ReadRecord(kModelsFile));
    ASSIGN_OR_RETURN(
        models, ChooseModels(selection_, options_.select.strip_prefix, record, report().notes));
    for (const ExportedModel& model : models) {
      for (const auto& [name, text] : model.settings) {
        attached_.try_emplace(model.folder + name, Output{model.folder + name, text});
      }
    }
    return absl::OkStatus();
  }

  absl::Status PlanOneFile() {
    const LayoutOptions layout{.max_file_bytes = std::numeric_limits<int64_t>::max(),
                               .drop_tied = options_.drop_tied};
    ASSIGN_OR_RETURN(const ExportPlan plan, PlanSafetensors({.selection = selection_}, layout));
    RETURN_IF_ERROR(AddSafetensors("", plan));
    outputs_.files.front().name = path_.filename();
    for (const auto& [name, file] : std::exchange(attached_, {})) {
      report().left_out.push_back({name, "an attached file"});
    }
    return absl::OkStatus();
  }

  absl::Status PlanFiles(std::span<const ExportedModel> models) {
    for (const ExportedModel& model : models) {
      if (model.original != nullptr) {
        AddOriginalFiles(model);
        continue;
      }
      attached_.erase(kMetadataFile);
      for (const Selected& selected : model.selection.entries) {
        report().left_out.push_back({selected.key, "not a file"});
      }
    }
    if (!attached_.empty() || !outputs_.files.empty()) return absl::OkStatus();
    return InvalidArgument(
        "{} holds no files, and was not imported from a folder; choose another "
        "format",
        checkpoint_.info().name);
  }

  absl::Status PlanHf(std::span<const ExportedModel> models) {
    if (models.size() > 1 && !options_.index.empty()) {
      return InvalidArgument("an index is for one model, and there are {}; select one's keys",
                             models.size());
    }
    for (const ExportedModel& model : models) {
      if (model.was(Packing::kRankTorch) && !attached_.contains(kConfigFile)) LiftSettings();
      ASSIGN_OR_RETURN(const WeightsName name, SafetensorsName(model));
      if (KeepsOriginalFiles(model)) {
        AddOriginalFiles(model);
      } else {
        RETURN_IF_ERROR(AddNewFiles(model, name));
      }
      // A configuration beside an adapter is that of its base model.
      if (name.stem != kAdapterStem) RETURN_IF_ERROR(StateRealDType(model));
    }
    if (options_.select.dtype) NoteUnconvertedFiles();
    return absl::OkStatus();
  }

  bool KeepsOriginalFiles(const ExportedModel& model) const {
    if (!model.is_unchanged || options_.sets_files() || options_.drop_tied) return false;
    if (!model.was(Packing::kTorch)) return model.was(Packing::kSafetensors);
    return !IsTransformersPickle(model) || !FitsInSafetensors(model.selection);
  }

  // For these, hf is the way from pytorch_model.bin to safetensors with an index. The loaders of
  // other libraries are not sure to take both.
  bool IsTransformersPickle(const ExportedModel& model) const {
    return model.was(Packing::kTorch) && model.subfolder().empty() &&
           attached_.contains(kConfigFile) &&
           model.OriginalName().value_or(WeightsName()).stem == "pytorch_model";
  }

  // With no original to go by, the attached files tell which library the model is for.
  absl::StatusOr<WeightsName> SafetensorsName(const ExportedModel& model) {
    if (const std::optional<WeightsName> name = model.OriginalName()) return name->AsSafetensors();
    const std::string config_name = model.folder + kConfigFile;
    if (model.settings.contains(kAdapterConfig) ||
        (attached_.contains(model.folder + kAdapterConfig) && !attached_.contains(config_name))) {
      return WeightsName{.stem = kAdapterStem};
    }
    ASSIGN_OR_RETURN(const std::string config, ReadConfig(config_name));
    const bool is_diffusers = config.find(R"("_diffusers_version")") != std::string::npos;
    return is_diffusers ? WeightsName{.stem = "diffusion_pytorch_model"} : WeightsName();
  }

  void AddOriginalFiles(const ExportedModel& model) {
    const std::string subfolder = model.subfolder();
    for (size_t i = 0; i < model.slices.size(); ++i) {
      outputs_.files.push_back({subfolder + model.original->files[i].name, "", model.slices[i]});
    }
    if (!IsLeftToPython(model.original->packing)) attached_.erase(subfolder + kMetadataFile);
    if (model.was(Packing::kDcp)) {
      AddRivals(DcpRivals());
    } else if (!model.was(Packing::kRankTorch)) {
      AddRivalsOf(subfolder, model.OriginalName().value_or(WeightsName()));
    }
  }

  absl::StatusOr<LayoutOptions> LayoutFor(const ExportedModel& model,
                                          const WeightsName& name) const {
    LayoutOptions layout{
        .sharded = options_.sharded, .drop_tied = options_.drop_tied, .name = name};
    // Some loaders know no index: PEFT's, and Accelerate's for a model that it saved as one file.
    const std::optional<WeightsName> original = model.OriginalName();
    layout.prefer_single = name.stem == kAdapterStem ||
                           (original && !original->is_index && !IsTransformersPickle(model));
    if (options_.max_shard_bytes) {
      layout.max_file_bytes = *options_.max_shard_bytes;
    } else if (!options_.index.empty()) {
      ASSIGN_OR_RETURN(layout.weight_map, ReadIndex(options_.index));
    } else if (original && original->is_safetensors() && !options_.sharded) {
      layout.weight_map = model.OriginalWeightMap();
    } else if (layout.prefer_single) {
      layout.max_file_bytes = std::numeric_limits<int64_t>::max();
    }
    layout.prefer_single |= options_.model_only;
    return layout;
  }

  absl::Status AddNewFiles(const ExportedModel& model, const WeightsName& name) {
    const std::string subfolder = model.subfolder();
    ASSIGN_OR_RETURN(const LayoutOptions layout, LayoutFor(model, name));
    ASSIGN_OR_RETURN(const ExportPlan plan, PlanSafetensors(model, layout));
    RETURN_IF_ERROR(AddSafetensors(subfolder, plan));
    const bool is_single = layout.prefer_single && plan.files.size() == 1 && options_.index.empty();
    if (!options_.sharded && !is_single) {
      outputs_.files.push_back(IndexOf(subfolder + name.Index(), plan));
    }
    AddRivalsOf(subfolder, name);
    // A loader might prefer such a file to the new ones.
    for (const std::string& file : {subfolder + name.Single(), subfolder + name.Index()}) {
      if (attached_.erase(file) > 0)
        report().left_out.push_back({file, "a second copy of weights"});
    }
    return absl::OkStatus();
  }

  // Takes the metadata that an import kept out of the attached files.
  absl::StatusOr<ExportPlan> PlanSafetensors(const ExportedModel& model,
                                             const LayoutOptions& layout) {
    std::optional<Metadata> metadata = Metadata();
    if (const auto file = attached_.extract(model.subfolder() + kMetadataFile)) {
      ASSIGN_OR_RETURN(const std::string text, reader_.LoadText(*file.mapped().slices[0].stored));
      metadata = MetadataFromJson(Json::Parse(text).value_or(Json()));
    }
    if (!metadata) return InvalidArgument("{} is not a map from text to text", kMetadataFile);
    return PlanExport(model.selection, checkpoint_.info().world_size, *metadata, layout);
  }

  absl::Status AddSafetensors(const std::string& subfolder, const ExportPlan& plan) {
    for (const PlannedFile& file : plan.files) {
      ASSIGN_OR_RETURN(std::string header, EncodeSafetensorsHeader(file.header));
      outputs_.files.push_back({subfolder + file.name, std::move(header), file.slices});
    }
    std::ranges::copy(plan.left_out, std::back_inserter(report().left_out));
    std::ranges::copy(plan.notes, std::back_inserter(report().notes));
    return absl::OkStatus();
  }

  void AddRivals(const std::vector<std::string>& rivals) {
    std::ranges::copy(rivals, std::back_inserter(outputs_.rivals));
  }

  void AddRivalsOf(const std::string& subfolder, const WeightsName& name) {
    if (!path_.empty()) AddRivals(RivalsOf(path_, subfolder, name));
  }

  // Copies those files to the top, where a loader of the merged weights looks for them.
  void LiftSettings() {
    for (const StoredEntry* file : selection_.files) {
      if (!file->entry.key.starts_with(kSettingsFolder) || LooksLikeWeights(file->entry.key))
        continue;
      const std::string name = file->entry.key.substr(kSettingsFolder.size());
      attached_.try_emplace(name, Output{name, "", {Slice::Whole(*file)}});
    }
  }

  // Empty if there is no such attached file.
  absl::StatusOr<std::string> ReadConfig(const std::string& name) {
    const auto found = attached_.find(name);
    if (found == attached_.end() || found->second.bytes() > kMaxConfigBytes) return "";
    const Output& file = found->second;
    return file.slices.empty() ? file.text : reader_.LoadText(*file.slices[0].stored);
  }

  absl::Status StateRealDType(const ExportedModel& model) {
    const std::string name = model.subfolder() + kConfigFile;
    const bool is_asked = options_.select.dtype.has_value();
    const ConfigOptions how{.is_only_model = options_.format == Format::kHf,
                            .add_if_absent = is_asked};
    if (!attached_.contains(name)) {
      if (!path_.empty()) NoteStaleConfig(name, model);
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::string config, ReadConfig(name));
    std::string corrected = WithRealDType(config, model.selection.entries, how);
    if (corrected == config) return absl::OkStatus();
    attached_[name] = {name, std::move(corrected)};
    if (!is_asked) report().notes.push_back(CorrectionNote(name));
    return absl::OkStatus();
  }

  // The destination's own file is not the export's to change.
  void NoteStaleConfig(const std::string& name, const ExportedModel& model) {
    const absl::StatusOr<InputFile> file = InputFile::Open(path_ / name);
    const std::string config = file.ok() ? file->ReadText(0, kMaxConfigBytes).value_or("") : "";
    if (options_.format == Format::kHf &&
        WithRealDType(config, model.selection.entries, {}) != config) {
      report().notes.push_back(fmt::format(
          "the {} that was already there states another dtype, which loaders will convert to",
          Quote(name)));
    }
  }

  void NoteUnconvertedFiles() {
    std::vector<std::string> names;
    for (const auto& [name, file] : attached_) {
      const std::optional<WeightsName> weights = WeightsName::Parse(Path(name).filename().native());
      if (!weights || weights->is_index) continue;
      if (weights->extension != "bin" || MatchesGlob("*model*", weights->stem))
        names.push_back(name);
    }
    if (names.empty()) return;
    report().notes.push_back("weights in attached files are not converted: " + QuoteSome(names));
  }

  // The weights go last, so that a loader which finds them finds all the rest.
  Outputs Finish() {
    const std::set<std::string> executables(original_.executables.begin(),
                                            original_.executables.end());
    std::vector<Output> files;
    for (auto& [name, file] : attached_) {
      files.emplace_back(std::move(file)).executable = executables.contains(name);
    }
    std::ranges::move(outputs_.files, std::back_inserter(files));
    outputs_.files = std::move(files);
    outputs_.empty_folders = original_.empty_folders;
    report().checkpoint = checkpoint_.info().name;
    for (const Output& file : outputs_.files) {
      report().files.push_back(file.name);
      report().bytes += file.bytes();
    }
    if (options_.model_only) {
      std::ranges::move(NotesOnMissingSettings(report().files), std::back_inserter(report().notes));
    }
    return std::move(outputs_);
  }

  Checkpoint& checkpoint_;
  PortionReader reader_;
  const Path path_;
  const ExportOptions& options_;
  Selection selection_;
  OriginalFolder original_;
  // By name, until Finish adds them to `outputs_`.
  std::map<std::string, Output> attached_;
  Outputs outputs_;
};

}  // namespace

absl::StatusOr<std::optional<Outputs>> PlanOutputs(Checkpoint& checkpoint, const Path& path,
                                                   const ExportOptions& options) {
  return OutputPlanner(checkpoint, path, options).Run();
}

}  // namespace shardkeep::internal
