// Making, extending and propagating absl::Status.
#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shardkeep/error.h"

#define RETURN_IF_ERROR(expr)                                            \
  do {                                                                   \
    if (absl::Status failure_ = (expr); !failure_.ok()) return failure_; \
  } while (false)

#define SHARDKEEP_JOIN_(a, b) a##b
#define SHARDKEEP_JOIN(a, b) SHARDKEEP_JOIN_(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `lhs` may be a declaration.
#define SHARDKEEP_ASSIGN(result, lhs, expr)            \
  auto result = (expr);                                \
  if (!result.ok()) return std::move(result).status(); \
  lhs = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(lhs, expr) SHARDKEEP_ASSIGN(SHARDKEEP_JOIN(result_, __LINE__), lhs, expr)

// Catches our own mistakes, in every build. Never for bad input or damaged bytes.
#define CHECK(condition) \
  ((condition) ? void() : ::shardkeep::CheckFailed(#condition, __FILE__, __LINE__))

namespace shardkeep {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

absl::Status MakeError(absl::StatusCode code, std::string_view message, const ErrorInfo& info = {});

std::string_view Message(const absl::Status& status);

// The same code and details, with "context: " before the message. OK stays OK.
absl::Status Annotate(const absl::Status& status, std::string_view context);

// An error with the code that belongs to `info.reason`.
absl::Status MakeError(const ErrorInfo& info, std::string_view message);

template <typename... Args>
absl::Status Error(const ErrorInfo& info, fmt::format_string<Args...> format, Args&&... args) {
  return MakeError(info, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
absl::Status Error(absl::StatusCode code, fmt::format_string<Args...> format, Args&&... args) {
  return MakeError(code, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
absl::Status InvalidArgument(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

template <typename... Args>
absl::Status NotFound(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kNotFound, format, std::forward<Args>(args)...);
}

template <typename... Args>
absl::Status Damaged(fmt::format_string<Args...> format, Args&&... args) {
  return Error({Reason::kDamaged}, format, std::forward<Args>(args)...);
}

}  // namespace shardkeep
