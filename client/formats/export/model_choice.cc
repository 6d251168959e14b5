#include "client/formats/export/model_choice.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "client/formats/export/quantized.h"
#include "client/formats/safetensors.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

// What programs call their model, the likeliest first.
constexpr const char* kModelNames[] = {"model", "model_state_dict", "model_state", "state_dict",
                                       "module"};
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
// A container that is this many times smaller than the largest holds statistics or the like.
constexpr int64_t kNegligibleShare = 1000;
// Containers that lie deeper are taken as part of those around them.
constexpr size_t kMaxContainerDepth = 16;

bool MatchesAny(const auto& globs, const std::string& text) {
  return std::ranges::any_of(globs, [&](const char* glob) { return MatchesGlob(glob, text); });
}

bool IsTensor(const Selected& it) { return it.stored->entry.kind == EntryKind::kTensor; }

// The names of the containers that an entry lies in, outermost first. A key alone cannot tell
// {"model": {"norm.weight": w}} from a state_dict() that has the key "model.norm.weight".
std::vector<std::string> ContainersOf(std::string_view nesting) {
  const Json json = Json::Parse(nesting).value_or(Json());
  std::vector<std::string> names;
  for (size_t i = 0; json.array() != nullptr && i + 1 < json.array()->size(); i += 2) {
    const Json& name = (*json.array())[i];
    names.push_back(name.text() != nullptr ? *name.text() : name.Compact());
  }
  names.resize(std::min(names.size(), kMaxContainerDepth));
  return names;
}

// A state's containers that have tensors in them.
struct Container {
  // Of its keys.
  std::string prefix;
  // Of the tensors that lie directly in it, if there are any, and of all.
  std::optional<int64_t> own_bytes = {};
  int64_t bytes = 0;
  std::map<std::string, Container> parts = {};
};

bool IsForTraining(const std::string& name, const Container& container) {
  // PyTorch's optimizers have all their tensors in that one part.
  const bool is_optimizer =
      !container.own_bytes && container.parts.size() == 1 && container.parts.contains("state");
  return is_optimizer || MatchesAny(kTrainingNames, absl::AsciiStrToLower(name));
}

Container OutlineOf(const Selection& selection) {
  std::map<std::string_view, int64_t> by_nesting;
  for (const Selected& it : selection.entries) {
    if (IsTensor(it)) by_nesting[it.stored->entry.nesting] += Slice::Whole(*it.stored).bytes();
  }
  Container top;
  for (const auto& [nesting, bytes] : by_nesting) {
    Container* at = &top;
    for (const std::string& name : ContainersOf(nesting)) {
      at = &at->parts.try_emplace(name, Container{at->prefix + name + "."}).first->second;
      at->bytes += bytes;
    }
    at->own_bytes = at->own_bytes.value_or(0) + bytes;
  }
  return top;
}

// What kModelsFile says of each model, by its prefix.
using Recorded = std::map<std::string, const Json*>;

struct Choice {
  std::string prefix;
  // The containers under the prefix that are not part of the model.
  std::vector<std::string> except = {};
};

class Chooser {
 public:
  explicit Chooser(const Recorded& recorded) : recorded_(recorded) {}

  // Picks the models among a container's parts.
  void Divide(const Container& container) {
    const auto known = recorded_.lower_bound(container.prefix);
    // A recorded model's prefix goes on past its container's if a module is wrapped around it.
    if (HasRecord(container) && (known->first == container.prefix || container.parts.empty())) {
      return chosen.push_back({known->first});
    }
    const Container* named = PartNamedLikeModel(container);
    int64_t largest = 0;
    for (const auto& [name, part] : container.parts) {
      if (!IsForTraining(name, part)) largest = std::max(largest, part.bytes);
    }
    // Unless loose tensors outweigh each part, they are such things as a step's number.
    if (named == nullptr && container.own_bytes >= largest) {
      largest = *container.own_bytes;
      Choice& loose = chosen.emplace_back(Choice{container.prefix});
      for (const auto& [name, part] : container.parts) loose.except.push_back(part.prefix);
    }
    for (const auto& [name, part] : container.parts) {
      if (IsForTraining(name, part)) continue;
      if (named != nullptr ? &part != named : part.bytes < largest / kNegligibleShare) {
        passed_over.push_back(part.prefix.substr(0, part.prefix.size() - 1));
      } else if (HasModelInside(part)) {
        Divide(part);
      } else {
        chosen.push_back({part.prefix});
      }
    }
  }

  std::vector<Choice> chosen;
  // The keys of containers that might have been models.
  std::vector<std::string> passed_over;

 private:
  static const Container* PartNamedLikeModel(const Container& container) {
    for (const char* name : kModelNames) {
      if (container.parts.contains(name)) return &container.parts.at(name);
    }
    return nullptr;
  }

  bool HasRecord(const Container& container) const {
    const auto next = recorded_.lower_bound(container.prefix);
    return next != recorded_.end() && next->first.starts_with(container.prefix);
  }

  bool HasModelInside(const Container& container) const {
    return HasRecord(container) || PartNamedLikeModel(container) != nullptr ||
           std::ranges::any_of(container.parts, [&](const auto& it) {
             return !IsForTraining(it.first, it.second) && HasModelInside(it.second);
           });
  }

  const Recorded& recorded_;
};

// Takes out the names that torch.compile and DistributedDataParallel put in a state_dict()'s keys,
// unless that would make two of them the same.
void StripWrappers(Selection& model) {
  constexpr std::string_view kParallel = "module.";
  std::vector<Selected> stripped = model.entries;
  for (Selected& it : stripped) {
    it.key = absl::StrReplaceAll("." + it.key, {{"._orig_mod.", "."}}).substr(1);
  }
  if (std::ranges::all_of(stripped,
                          [&](const auto& it) { return it.key.starts_with(kParallel); })) {
    for (Selected& it : stripped) it.key.erase(0, kParallel.size());
  }
  std::set<std::string_view> keys;
  for (const Selected& it : stripped) keys.insert(it.key);
  if (keys.size() == stripped.size()) model.entries = std::move(stripped);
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

absl::StatusOr<Selection> TensorsOfModel(const Selection& selection, const Choice& choice) {
  ASSIGN_OR_RETURN(Selection model, Below(selection, choice.prefix));
  std::erase_if(model.entries, [&](const Selected& it) {
    const std::string& key = it.stored->entry.key;
    if (std::ranges::any_of(choice.except, [&](const auto& part) { return key.starts_with(part); }))
      return true;
    return !IsTensor(it) && !key.ends_with(kSubclassSuffix);  // The report names those.
  });
  return model;
}

absl::StatusOr<ExportedModel> ModelOf(const Selection& selection, const Choice& choice,
                                      const Json& record, std::vector<std::string>& notes) {
  ExportedModel model;
  ASSIGN_OR_RETURN(model.selection, TensorsOfModel(selection, choice));
  if (record.is_null()) StripWrappers(model.selection);
  FollowRecord(record, model.selection);
  FindTies(model.selection.entries);
  model.settings = MetadataFromJson(record["files"]).value_or(Metadata());
  if (const std::string* problem = record["problem"].text()) {
    notes.push_back("the model's state is given as it was saved, because " + Quote(*problem));
  }
  return model;
}

}  // namespace

absl::StatusOr<std::vector<ExportedModel>> ChooseModels(const Selection& selection,
                                                        const std::string& prefix,
                                                        std::string_view record,
                                                        std::vector<std::string>& notes) {
  ASSIGN_OR_RETURN(const Json json,
                   record.empty() ? Json() : InFile(kModelsFile, Json::Parse(record)));
  Recorded recorded;
  if (const Json::Array* models = json["models"].array()) {
    for (const Json& model : *models) {
      if (const std::string* place = model["prefix"].text()) recorded[*place] = &model;
    }
  }
  Chooser chooser(recorded);
  prefix.empty() ? chooser.Divide(OutlineOf(selection)) : chooser.chosen.push_back({prefix});
  if (chooser.chosen.empty()) notes.emplace_back("no tensors were found that are a model's");
  if (!chooser.passed_over.empty()) {
    notes.push_back("not taken for the model: " + QuoteSome(chooser.passed_over));
  }

  const Json none;
  std::vector<ExportedModel> models;
  for (const Choice& choice : chooser.chosen) {
    const auto known = recorded.find(choice.prefix);
    ASSIGN_OR_RETURN(
        ExportedModel model,
        ModelOf(selection, choice, known == recorded.end() ? none : *known->second, notes));
    if (chooser.chosen.size() > 1 && !choice.prefix.empty()) {
      model.folder = choice.prefix.substr(0, choice.prefix.size() - 1) + "/";
    }
    models.push_back(std::move(model));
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
