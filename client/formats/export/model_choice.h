// Finding the model in a checkpoint of training, beside its optimizer and the rest.
//
// docs/import-export.md gives the rule. A save of a transformers model also attaches kModelsFile:
//
//   {"models": [{"prefix": "model.",                 where the model is in the state
//                "files": {"config.json": "..."},    the text of what save_pretrained would write
//                "tied": ["lm_head.weight"],         keys that its loader makes from others
//                "keys": {"in file": "in state"}}]}  for an adapter, the only keys of its file
//
// A model that could not be described has only its "prefix", and a "problem".
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/export/exported_model.h"

namespace shardkeep::internal {

// `prefix`, unless it is empty, says where the model is. `record` is the text of kModelsFile, or
// empty. Of several models, each gets a subfolder. They point where `selection` does.
absl::StatusOr<std::vector<ExportedModel>> ChooseModels(const Selection& selection,
                                                        const std::string& prefix,
                                                        std::string_view record,
                                                        std::vector<std::string>& notes);

// Whether a file of a checkpoint's folder is needed only to go on training.
bool IsOnlyForTraining(const std::string& name);

// What to tell a user whose folder of these files cannot be loaded by itself.
std::vector<std::string> NotesOnMissingSettings(std::span<const std::string> names);

}  // namespace shardkeep::internal
