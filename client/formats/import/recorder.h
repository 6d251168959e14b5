// Working out an OriginalFolder from where its tensors turned out to lie.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/formats/import/survey.h"
#include "client/formats/original.h"
#include "shardkeep/state.h"

namespace shardkeep::internal {

class Recorder {
 public:
  explicit Recorder(const Survey& survey);

  // `entries` are the model's, and their keys start with `prefix`. Whatever in its files is not a
  // shard in row-major order joins the rest, so the files come back even if they are compressed.
  absl::Status AddModel(const Model& model, const std::string& prefix,
                        std::span<const SaveEntry> entries);

  const OriginalFolder& original() const { return original_; }
  // The entry kRestFile, whose bytes are read as they are saved.
  SaveEntry Rest() const;
  // A note for the user if the rest is too large to be only headers.
  std::optional<std::string> WasteNote() const;

 private:
  // A range of a file that is part of the rest.
  struct Gap {
    InputFile file;
    int64_t file_offset_bytes;
    int64_t rest_end_bytes;
  };
  struct Found;

  OriginalFile AddFile(std::string name, const InputFile& file, std::vector<Found> found);
  int64_t rest_bytes() const { return gaps_.empty() ? 0 : gaps_.back().rest_end_bytes; }

  const Path folder_;
  OriginalFolder original_;
  std::vector<Gap> gaps_;
  int64_t file_bytes_ = 0;
};

}  // namespace shardkeep::internal
