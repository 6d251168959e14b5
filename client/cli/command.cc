#include "client/cli/command.h"

#include "absl/strings/numbers.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {

ExitCode ExitCodeFor(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return ExitCode::kOk;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
      return ExitCode::kBadInput;
    case absl::StatusCode::kNotFound:
      return ExitCode::kNotFound;
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kAborted:
      return ExitCode::kConflict;
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kDeadlineExceeded:
      return ExitCode::kUnavailable;
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
      return ExitCode::kDenied;
    case absl::StatusCode::kDataLoss:
      return ExitCode::kDamaged;
    case absl::StatusCode::kCancelled:
      return ExitCode::kInterrupted;
    default:
      return ExitCode::kFailed;
  }
}

void Arguments::Set(const std::string& name, std::vector<std::string> values) {
  values_[name] = std::move(values);
}

const std::vector<std::string>& Arguments::List(const std::string& name) const {
  const auto found = values_.find(name);
  CHECK(found != values_.end());
  return found->second;
}

std::string WithoutSlash(std::string run) {
  if (run.size() > 1 && run.ends_with('/')) run.pop_back();
  return run;
}

absl::StatusOr<std::optional<int64_t>> Arguments::Integer(const std::string& name) const {
  if (!Has(name)) return std::nullopt;
  if (int64_t number = 0; absl::SimpleAtoi(Text(name), &number)) return number;
  return InvalidArgument("{} takes a whole number, not {}", name, Quote(Text(name)));
}

absl::StatusOr<std::map<std::string, std::string>> Arguments::Labels(
    const std::string& name) const {
  std::map<std::string, std::string> labels;
  for (const std::string& label : List(name)) {
    const size_t equals = label.find('=');
    if (equals == 0 || equals == std::string::npos) {
      return InvalidArgument("{} takes NAME=VALUE, not {}", name, Quote(label));
    }
    labels[label.substr(0, equals)] = label.substr(equals + 1);
  }
  return labels;
}

absl::StatusOr<std::optional<absl::Duration>> Arguments::Duration(const std::string& name) const {
  if (!Has(name)) return std::nullopt;
  const std::string text = Text(name);
  absl::Duration duration;
  if (double number = 0; absl::SimpleAtod(text, &number)) {
    duration = absl::Seconds(number);
  } else if (text.ends_with('d') && absl::SimpleAtod(text.substr(0, text.size() - 1), &number)) {
    duration = absl::Hours(24 * number);
  } else if (!absl::ParseDuration(text, &duration)) {
    duration = absl::ZeroDuration();
  }
  if (duration > absl::ZeroDuration() && duration < absl::InfiniteDuration()) return duration;
  return InvalidArgument("{} takes a duration such as 90s, 12h or 7d, not {}", name, Quote(text));
}

}  // namespace shardkeep::internal::cli
