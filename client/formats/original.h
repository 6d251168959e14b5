// What an import remembers of a folder, so that an export can give the folder back. A save from
// Hugging Face's Trainer writes the same record, of the folder that Trainer would have made.
//
// A file of weights is tensors' bytes, and the rest: headers, pickles and padding. The tensors are
// stored as entries like any others. The rest of all such files, end to end, is one attached file,
// and a second one says how the two interleave. So a file comes back byte for byte whatever its
// format, with no code that knows the format, and its tensors are stored only once.
//
// Both belong to their own checkpoint, and would be wrong beside other tensors. So
// Python never lists them, and they cannot be carried into a later save.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/format.h"
#include "client/formats/portions.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

inline constexpr char kRecordFolder[] = ".shardkeep-import";
inline constexpr char kOriginalFile[] = ".shardkeep-import/original.json";
inline constexpr char kRestFile[] = ".shardkeep-import/rest";

// Where a save from Python notes its models: see export/model_choice.h. It is not listed either.
inline constexpr char kModelsFile[] = ".shardkeep-models.json";

// Whether `entry` is one of those three.
inline bool IsRecord(const Entry& entry) {
  return entry.kind == EntryKind::kFile &&
         (entry.key == kOriginalFile || entry.key == kRestFile || entry.key == kModelsFile);
}

// So many bytes of the rest, and then a box of a tensor in row-major order.
struct Stretch {
  int64_t rest_bytes = 0;
  // Empty if no tensor follows.
  std::string key = {};
  Box box = {};
};

struct OriginalFile {
  // Within its model's folder.
  std::string name;
  std::vector<Stretch> stretches;
};

struct OriginalModel {
  Packing packing = Packing::kSafetensors;
  // Empty, or such as "unet/".
  std::string subfolder;
  // What the import put before each of its keys. No model's prefix starts with another's.
  std::string prefix;
  // Never empty. The last is the one that a loader looks for first, such as the index.
  std::vector<OriginalFile> files;
};

struct OriginalFolder {
  std::vector<OriginalModel> models;
  std::vector<std::string> empty_folders;
  // Among the attached files.
  std::vector<std::string> executables;
};

std::string EncodeOriginal(const OriginalFolder& original);
// Every name in the result passes ValidateFileName.
absl::StatusOr<OriginalFolder> DecodeOriginal(std::string_view text);

// For each model, and each of its files, the slices of `entries` that make up that file.
using OriginalSlices = std::vector<std::vector<std::vector<Slice>>>;
absl::StatusOr<OriginalSlices> SliceOriginal(const OriginalFolder& original,
                                             std::span<const StoredEntry> entries);

}  // namespace shardkeep::internal
