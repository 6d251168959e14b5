#include "common/status.h"

#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace shardkeep {
namespace {

// Details ride in a status as payloads under these names.
constexpr char kReasonPayload[] = "shardkeep/reason";
constexpr char kRanksPayload[] = "shardkeep/ranks";
std::string KeyPayload(size_t index) { return fmt::format("shardkeep/key/{}", index); }

// Not from a std::string: Clang 18 and GCC, which built Abseil, mangle that constructor
// differently.
absl::Cord Payload(absl::string_view text) { return absl::Cord(text); }

constexpr size_t kMaxListed = 64;

absl::StatusCode CodeFor(Reason reason) {
  switch (reason) {
    case Reason::kRanksDisagree:
    case Reason::kBadTiling:
    case Reason::kReplicasDiffer:
    case Reason::kLimitExceeded:
      return absl::StatusCode::kInvalidArgument;
    case Reason::kRanksMissing:
    case Reason::kRanksStalled:
      return absl::StatusCode::kDeadlineExceeded;
    case Reason::kRankFailed:
    case Reason::kJobRestarted:
    case Reason::kOverwriteRace:
      return absl::StatusCode::kAborted;
    case Reason::kPinned:
    case Reason::kStateMismatch:
    case Reason::kReadOnly:
      return absl::StatusCode::kFailedPrecondition;
    case Reason::kDamaged:
      return absl::StatusCode::kDataLoss;
    case Reason::kDamagedInTransit:
    case Reason::kObjectStore:
      return absl::StatusCode::kUnavailable;
    case Reason::kUnspecified:
      break;
  }
  return absl::StatusCode::kUnknown;
}

std::vector<int> NumbersIn(const absl::Status& status, const char* payload) {
  std::vector<int> numbers;
  const std::string text(status.GetPayload(payload).value_or(absl::Cord()));
  for (const absl::string_view word : absl::StrSplit(text, ',')) {
    if (int number = 0; absl::SimpleAtoi(word, &number)) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

void CheckFailed(const char* condition, const char* file, int line) {
  fmt::print(stderr, "{}:{}: check failed: {}\n", file, line, condition);
  std::abort();
}

absl::Status MakeError(absl::StatusCode code, std::string_view message, const ErrorInfo& info) {
  absl::Status status(code, {message.data(), message.size()});
  if (info.reason != Reason::kUnspecified) {
    status.SetPayload(kReasonPayload, Payload(std::to_string(static_cast<int>(info.reason))));
  }
  if (!info.ranks.empty()) {
    const auto listed = absl::MakeConstSpan(info.ranks).subspan(0, kMaxListed);
    status.SetPayload(kRanksPayload, Payload(absl::StrJoin(listed, ",")));
  }
  for (size_t i = 0; i < info.keys.size() && i < kMaxListed; ++i) {
    status.SetPayload(KeyPayload(i), Payload(info.keys[i]));
  }
  return status;
}

absl::Status MakeError(const ErrorInfo& info, std::string_view message) {
  return MakeError(CodeFor(info.reason), message, info);
}

ErrorInfo GetErrorInfo(const absl::Status& status) {
  ErrorInfo info;
  for (const int reason : NumbersIn(status, kReasonPayload)) {
    info.reason = static_cast<Reason>(reason);
  }
  info.ranks = NumbersIn(status, kRanksPayload);
  while (const auto key = status.GetPayload(KeyPayload(info.keys.size()))) {
    info.keys.emplace_back(*key);
  }
  return info;
}

std::string_view Message(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return MakeError(status.code(), fmt::format("{}: {}", context, Message(status)),
                   GetErrorInfo(status));
}

}  // namespace shardkeep
