// Checkpoint and run names.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace shardkeep {

// A run is one or more components joined by slashes. A component is any text except "", "." and
// "..", with no control characters and no space at either end.
absl::Status ValidateRun(std::string_view run);

// A run of one component.
absl::Status ValidateProject(std::string_view project);

// The first component of a run or of a checkpoint's name.
std::string_view ProjectOf(std::string_view name);

// What comes before, and after, the last slash of a checkpoint's name.
inline std::string_view RunOf(std::string_view name) { return name.substr(0, name.rfind('/')); }
inline std::string_view LeafOf(std::string_view name) { return name.substr(name.rfind('/') + 1); }

// A label's name is not empty.
absl::Status ValidateLabels(const std::map<std::string, std::string>& labels);

// A valid RUN/NAME.
class CheckpointName {
 public:
  // Accepts RUN/latest.
  static absl::StatusOr<CheckpointName> Parse(std::string_view name);
  // For naming what is to be written or removed: refuses RUN/latest.
  static absl::StatusOr<CheckpointName> ParseExact(std::string_view name);

  const std::string& full() const { return full_; }
  std::string_view project() const { return ProjectOf(full_); }
  std::string_view run() const { return std::string_view(full_).substr(0, slash_); }
  std::string_view leaf() const { return std::string_view(full_).substr(slash_ + 1); }
  bool is_latest() const { return leaf() == "latest"; }

  // RUN/latest for this run.
  CheckpointName Latest() const;
  // RUN/TAG for this run, if `tag` can be one.
  absl::StatusOr<CheckpointName> Tag(std::string_view tag) const;

  // The trailing digits, if there are any and they fit.
  std::optional<int64_t> DefaultStep() const;

 private:
  explicit CheckpointName(std::string_view full) : full_(full), slash_(full.rfind('/')) {}

  std::string full_;
  size_t slash_;
};

}  // namespace shardkeep
