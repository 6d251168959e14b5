// File names that come from outside, and errors about files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep::internal {

using Path = std::filesystem::path;

// What the names of Shardkeep's temporary folders start with.
inline constexpr char kPartialPrefix[] = ".shardkeep-partial-";

inline constexpr char kDigits[] = "0123456789";

// That `name`, joined to a folder, stays inside it and has only one spelling: it is relative, and
// no component is empty, "." or "..".
absl::Status ValidateFileName(std::string_view name);

// That `path` is not a URL, which would quietly be taken for a folder named such as "s3:".
absl::Status CheckLocal(const Path& path);

// Both follow symbolic links, and are false for what cannot be reached.
bool IsPresent(const Path& path);
bool IsFolder(const Path& path);

// The names in a folder, sorted.
absl::StatusOr<std::vector<std::string>> ListFolder(const Path& folder);

// `status` with the path before its message. OK stays OK.
absl::Status InFile(const Path& path, const absl::Status& status);

template <typename T>
absl::StatusOr<T> InFile(const Path& path, absl::StatusOr<T> result) {
  if (!result.ok()) return InFile(path, result.status());
  return result;
}

// Such as "model.safetensors: cannot open: Permission denied", for `action` "open".
absl::Status FileError(const Path& path, std::string_view action, int error_number);

// Shell-style: "*" matches any text, dots and slashes included; "?" and "[a-z]" match a character.
bool MatchesGlob(const std::string& glob, const std::string& text);

// The glob that matches only `text`.
std::string EscapeGlob(const std::string& text);

// The digits that follow the first `marker` in `name`, if there are any and they fit.
std::optional<int64_t> NumberAfter(std::string_view name, std::string_view marker);

// Such as "'a', 'b' and 7 more".
std::string QuoteSome(std::span<const std::string> names, size_t max_quoted = 8);

}  // namespace shardkeep::internal
