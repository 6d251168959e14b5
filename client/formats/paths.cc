#include "client/formats/paths.h"

#include <fnmatch.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <clocale>
#include <system_error>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

// Never UNAVAILABLE or PERMISSION_DENIED, which would blame the server.
absl::StatusCode CodeFor(int error_number) {
  switch (error_number) {
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EEXIST:
    case ENOTEMPTY:
      return absl::StatusCode::kAlreadyExists;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return absl::StatusCode::kResourceExhausted;
    case EIO:
      return absl::StatusCode::kInternal;
    default:
      return absl::StatusCode::kInvalidArgument;
  }
}

}  // namespace

absl::Status ValidateFileName(std::string_view name) {
  if (Printable(name) != name) {
    return InvalidArgument("file name {} has a control character or is not UTF-8", Quote(name));
  }
  for (const absl::string_view part :
       absl::StrSplit(absl::string_view(name.data(), name.size()), '/')) {
    if (part.empty() || part == "." || part == "..") {
      return InvalidArgument("file name {} is not a plain path inside the folder", Quote(name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckLocal(const Path& path) {
  // Not by its two slashes, of which pathlib leaves one.
  const Path first = path.empty() ? path : *path.begin();
  if (!first.native().ends_with(':') || IsPresent(first)) return absl::OkStatus();
  return InFile(
      path, InvalidArgument("a URL is not a local path; 'shardkeep cp' copies between servers"));
}

bool IsPresent(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool IsFolder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

absl::StatusOr<std::vector<std::string>> ListFolder(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator it(folder, error), end; !error && it != end;
       it.increment(error)) {
    names.push_back(it->path().filename());
  }
  if (error) return FileError(folder, "list", error.value());
  std::ranges::sort(names);
  return names;
}

absl::Status InFile(const Path& path, const absl::Status& status) {
  return status.ok() ? status : Annotate(status, Printable(path.native()));
}

absl::Status FileError(const Path& path, std::string_view action, int error_number) {
  return InFile(path, Error(CodeFor(error_number), "cannot {}: {}", action,
                            std::generic_category().message(error_number)));
}

bool MatchesGlob(const std::string& glob, const std::string& text) {
  // Whatever the program's locale, "?" is one character of UTF-8.
  static locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  locale_t previous = uselocale(utf8);
  const bool matches = fnmatch(glob.c_str(), text.c_str(), FNM_NOESCAPE) == 0;
  uselocale(previous);
  return matches;
}

std::string EscapeGlob(const std::string& text) {
  return absl::StrReplaceAll(text, {{"*", "[*]"}, {"?", "[?]"}, {"[", "[[]"}});
}

std::optional<int64_t> NumberAfter(std::string_view name, std::string_view marker) {
  const size_t at = name.find(marker);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = name.substr(at + marker.size());
  int64_t number = 0;
  const bool parsed = std::from_chars(rest.begin(), rest.end(), number).ec == std::errc();
  return parsed && !rest.starts_with('-') ? std::optional(number) : std::nullopt;
}

std::string QuoteSome(std::span<const std::string> names, size_t max_quoted) {
  std::string out;
  for (const std::string& name : names.first(std::min(names.size(), max_quoted))) {
    out += (out.empty() ? "" : ", ") + Quote(name);
  }
  if (names.size() > max_quoted) out += fmt::format(" and {} more", names.size() - max_quoted);
  return out;
}

}  // namespace shardkeep::internal
