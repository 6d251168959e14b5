#include "common/names.h"

#include <charconv>

#include "absl/strings/str_split.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep {

absl::Status ValidateRun(std::string_view run) {
  RETURN_IF_ERROR(CheckLimit("bytes in a name", run.size(), kMaxNameBytes));
  if (Printable(run) != run) {
    return InvalidArgument("name {} has a control character or is not UTF-8", Quote(run));
  }
  for (const absl::string_view part :
       absl::StrSplit(absl::string_view(run.data(), run.size()), '/')) {
    if (part.empty() || part == "." || part == "..") {
      return InvalidArgument("name {} has a component that is empty, '.' or '..'", Quote(run));
    }
    if (part.front() == ' ' || part.back() == ' ') {
      return InvalidArgument("name {} has a space at the end of a component", Quote(run));
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateProject(std::string_view project) {
  if (ProjectOf(project) != project) return InvalidArgument("{} is not a project", Quote(project));
  return ValidateRun(project);
}

std::string_view ProjectOf(std::string_view name) { return name.substr(0, name.find('/')); }

absl::Status ValidateLabels(const std::map<std::string, std::string>& labels) {
  RETURN_IF_ERROR(CheckLimit("labels", labels.size(), kMaxLabels));
  for (const auto& [name, value] : labels) {
    if (name.empty()) return InvalidArgument("a label has no name");
    RETURN_IF_ERROR(
        CheckLimit("bytes in a label", std::max(name.size(), value.size()), kMaxLabelBytes));
  }
  return absl::OkStatus();
}

absl::StatusOr<CheckpointName> CheckpointName::Parse(std::string_view name) {
  RETURN_IF_ERROR(ValidateRun(name));
  if (name.find('/') == std::string_view::npos) {
    return InvalidArgument("{} is not a checkpoint name: write RUN/NAME, such as llama/step-900",
                           Quote(name));
  }
  return CheckpointName(name);
}

absl::StatusOr<CheckpointName> CheckpointName::ParseExact(std::string_view name) {
  ASSIGN_OR_RETURN(CheckpointName parsed, Parse(name));
  if (parsed.is_latest()) {
    return InvalidArgument(
        "{}: 'latest' is reserved for the run's last commit; give the checkpoint's own name", name);
  }
  return parsed;
}

CheckpointName CheckpointName::Latest() const {
  return CheckpointName(fmt::format("{}/latest", run()));
}

absl::StatusOr<CheckpointName> CheckpointName::Tag(std::string_view tag) const {
  if (tag.empty() || tag == "latest" || tag.find('/') != std::string_view::npos) {
    return InvalidArgument("{} cannot be a tag: give a name with no slash, other than 'latest'",
                           Quote(tag));
  }
  return Parse(fmt::format("{}/{}", run(), tag));
}

std::optional<int64_t> CheckpointName::DefaultStep() const {
  const std::string_view digits = leaf().substr(leaf().find_last_not_of("0123456789") + 1);
  int64_t step = 0;
  if (std::from_chars(digits.begin(), digits.end(), step).ec != std::errc()) return std::nullopt;
  return step;
}

}  // namespace shardkeep
