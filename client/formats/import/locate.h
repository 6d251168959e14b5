// Finding the weights that a path stands for.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/format.h"
#include "client/formats/hf_index.h"

namespace shardkeep::internal {

// One set of weights, which an import turns into entries.
struct Model {
  Packing packing;
  // What errors name: the one file, the index, or else the folder.
  Path path;
  // Those that hold the tensors, in order of rank if they have ranks. All exist.
  std::vector<Path> weight_files;
  // Those that say where the tensors are: the index, or DCP's metadata.
  std::vector<Path> index_files = {};
  // Empty without a Hugging Face index.
  WeightMap weight_map = {};
  // Empty, or such as "unet/" for a part of a pipeline.
  std::string subfolder = {};

  bool has_hf_index() const { return index_files.size() == 1 && index_files.front() == path; }
};

struct Located {
  Format format;
  // The folder whose other files belong with the weights. Empty if there is none.
  Path folder;
  // One; or one for each part of a pipeline; or none, if the format is kFiles.
  std::vector<Model> models;
  std::vector<std::string> notes = {};
};

// Judges a file by its first bytes, and a folder by the names in it. A folder with no weights of
// its own stands for those in its subfolders. An index stands for its folder, which settles any
// doubt about which weights are meant.
absl::StatusOr<Located> Locate(const Path& path);

// That each key of the index is in the file that the index names. `file_of` says where each key was
// found. Keys that the index omits are loaded by transformers, so they only earn a note.
absl::Status CheckAgainstIndex(const Model& model, const std::map<std::string, Path>& file_of,
                               std::vector<std::string>& notes);

}  // namespace shardkeep::internal
