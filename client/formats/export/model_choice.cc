#include "client/formats/export/model_choice.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "client/formats/export/quantized.h"
#include "client/formats/safetensors.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// What programs call their model, the likeliest first.
constexpr std::string_view kModelNames[] = {"model", "model_state_dict", "model_state",
                                            "state_dict", "module"};
// Globs for what they call the rest, in lower case.
constexpr const char* kTrainingNames[] = {"opt",         "opt_*",   "*_opt",   "*optim*",
                                          "*sched*",     "*rng*",   "random*", "*scaler*",
                                          "train_state", "*loader*"};
constexpr const char* kTrainingFiles[] = {
    "optimizer*.pt",       "optimizer*.bin",     "scheduler*.pt",
    "scheduler*.bin",      "scaler.pt",          "rng_state*.pth",
    "random_states_*.pkl", "optim_world_size_*", "extra_state_world_size_*",
    "global_step*/*",      "optimizer_[0-9]/*",  "common.pt",
    "trainer/README.txt"};
// What DistributedDataParallel and torch.compile put before every key of a state_dict().
constexpr std::string_view kWrapperNames[] = {"module.", "_orig_mod."};

bool MatchesAny(const auto& globs, const std::string& text) {
  return std::ranges::any_of(globs, [&](const char* glob) { return MatchesGlob(glob, text); });
}

bool IsTrainingName(const std::string& name) {
  return MatchesAny(kTrainingNames, absl::AsciiStrToLower(name));
}

bool IsTensor(const Selected& it) { return it.stored->entry.kind == EntryKind::kTensor; }

// The names of the containers that an entry lies in, outermost first. A key alone cannot tell
// {"model": {"norm.weight": w}} from a state_dict() that has the key "model.norm.weight".
using Containers = std::vector<std::string>;

Containers ContainersOf(const std::string& nesting) {
  const Json json = Json::Parse(nesting).value_or(Json());
  Containers names;
  for (size_t i = 0; json.array() != nullptr && i + 1 < json.array()->size(); i += 2) {
    const Json& name = (*json.array())[i];
    names.push_back(name.text() != nullptr ? *name.text() : name.Compact());
  }
  return names;
}

std::string PrefixOf(std::span<const std::string> containers) {
  return containers.empty() ? "" : absl::StrJoin(containers, ".") + ".";
}

// The bytes of the tensors that lie directly in each container.
using Outline = std::map<Containers, int64_t>;

Outline OutlineOf(const Selection& selection) {
  std::map<std::string_view, int64_t> by_nesting;
  for (const Selected& it : selection.entries) {
    if (IsTensor(it)) by_nesting[it.stored->entry.nesting] += Slice::Whole(*it.stored).bytes();
  }
  Outline outline;
  for (const auto& [nesting, bytes] : by_nesting) {
    outline[ContainersOf(std::string(nesting))] += bytes;
  }
  return outline;
}

// The outermost containers that have the likeliest of kModelNames.
std::set<std::string> NamedLikeModels(const Outline& outline) {
  std::map<std::pair<size_t, ptrdiff_t>, std::set<std::string>> best_first;
  for (const auto& [containers, bytes] : outline) {
    for (size_t depth = 0; depth < containers.size() && !IsTrainingName(containers[depth]);
         ++depth) {
      const auto* name = std::ranges::find(kModelNames, containers[depth]);
      if (name == std::end(kModelNames)) continue;
      best_first[{depth, name - kModelNames}].insert(PrefixOf({containers.data(), depth + 1}));
    }
  }
  return best_first.empty() ? std::set<std::string>() : best_first.begin()->second;
}

// The empty prefix stands for the tensors that are in no container. Unless they outweigh each of
// the others, they are such things as a step's number.
std::set<std::string> NotForTraining(const Outline& outline) {
  std::map<std::string, int64_t> sizes;
  for (const auto& [containers, bytes] : outline) {
    if (!containers.empty() && IsTrainingName(containers.front())) continue;
    sizes[containers.empty() ? "" : containers.front() + "."] += bytes;
  }
  const auto largest =
      std::ranges::max_element(sizes, {}, [](const auto& it) { return it.second; });
  std::set<std::string> prefixes;
  for (const auto& [prefix, bytes] : sizes) {
    if (!prefix.empty() || largest->first.empty()) prefixes.insert(prefix);
  }
  return prefixes;
}

std::set<std::string> ChoosePrefixes(const Selection& selection,
                                     const std::map<std::string, const Json*>& recorded) {
  const Outline outline = OutlineOf(selection);
  const std::set<std::string> named = NamedLikeModels(outline);
  std::set<std::string> known;
  for (const auto& [prefix, model] : recorded) {
    const auto is_inside = [&](const Selected& it) { return it.key.starts_with(prefix); };
    const bool is_outranked = named.contains("model.") && !prefix.starts_with("model.");
    if (!is_outranked && std::ranges::any_of(selection.entries, is_inside)) known.insert(prefix);
  }
  if (!known.empty()) return known;
  return named.empty() ? NotForTraining(outline) : named;
}

void StripWrappers(Selection& model) {
  for (bool again = !model.entries.empty(); std::exchange(again, false);) {
    for (const std::string_view name : kWrapperNames) {
      const auto is_wrapped = [&](const Selected& it) { return it.key.starts_with(name); };
      if (!std::ranges::all_of(model.entries, is_wrapped)) continue;
      for (Selected& it : model.entries) it.key.erase(0, name.size());
      again = true;
    }
  }
}

// Leaves what save_pretrained would write, under the keys that it would use.
void FollowRecord(const Json& record, Selection& model) {
  const std::vector<std::string> tied = record["tied"].Texts();
  std::erase_if(model.entries,
                [&](const Selected& it) { return std::ranges::count(tied, it.key); });
  const std::optional<Metadata> keys = MetadataFromJson(record["keys"]);
  if (!keys) return;
  std::map<std::string, Selected> by_key;
  for (const Selected& it : model.entries) by_key.emplace(it.key, it);
  model.entries.clear();
  for (const auto& [in_file, in_state] : *keys) {
    const auto found = by_key.find(in_state);
    if (found != by_key.end()) model.entries.emplace_back(found->second).key = in_file;
  }
}

absl::StatusOr<Selection> TensorsOfModel(const Selection& selection, const std::string& prefix) {
  ASSIGN_OR_RETURN(Selection model, Below(selection, prefix));
  std::erase_if(model.entries, [&](const Selected& it) {
    if (!IsTensor(it)) return !it.key.ends_with(kSubclassSuffix);  // The report names those.
    if (!prefix.empty()) return false;
    const std::string& nesting = it.stored->entry.nesting;
    return !nesting.empty() && !ContainersOf(nesting).empty();
  });
  return model;
}

}  // namespace

absl::StatusOr<std::vector<ExportedModel>> ChooseModels(const Selection& selection,
                                                        std::string_view record) {
  ASSIGN_OR_RETURN(const Json json,
                   record.empty() ? Json() : InFile(kModelsFile, Json::Parse(record)));
  std::map<std::string, const Json*> recorded;
  if (const Json::Array* models = json["models"].array()) {
    for (const Json& model : *models) {
      if (const std::string* prefix = model["prefix"].text()) recorded[*prefix] = &model;
    }
  }
  const std::set<std::string> prefixes = ChoosePrefixes(selection, recorded);
  std::vector<ExportedModel> models;
  for (const std::string& prefix : prefixes) {
    ExportedModel& model = models.emplace_back();
    ASSIGN_OR_RETURN(model.selection, TensorsOfModel(selection, prefix));
    if (prefixes.size() > 1 && !prefix.empty()) {
      model.folder = prefix.substr(0, prefix.size() - 1) + "/";
    }
    if (const auto found = recorded.find(prefix); found != recorded.end()) {
      FollowRecord(*found->second, model.selection);
      model.settings = MetadataFromJson((*found->second)["files"]).value_or(Metadata());
    } else {
      StripWrappers(model.selection);
    }
    FindTies(model.selection.entries);
  }
  return models;
}

bool IsOnlyForTraining(const std::string& name) { return MatchesAny(kTrainingFiles, name); }

std::vector<std::string> NotesOnMissingSettings(std::span<const std::string> names) {
  const auto has = [&](std::initializer_list<const char*> globs) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return MatchesAny(globs, Path(name).filename()); });
  };
  std::vector<std::string> notes;
  if (!has({"config.json", "adapter_config.json"})) {
    notes.emplace_back(
        "there is no configuration; save the model itself and not its state_dict(), or attach "
        "config.json with files=");
  }
  if (!has({"tokenizer*", "vocab.*", "*processor_config.json"})) {
    notes.emplace_back("there is no tokenizer; attach its files to the save with files=");
  }
  return notes;
}

}  // namespace shardkeep::internal
