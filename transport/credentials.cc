#include "transport/credentials.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep {

absl::StatusOr<std::string> ReadCredentialFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(4 * kMiB, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (file.eof()) return text;
  return InvalidArgument("cannot read {}: {}", Quote(path),
                         file ? "it has 4 MiB or more" : std::generic_category().message(errno));
}

absl::StatusOr<std::string> TidyToken(std::string token) {
  absl::StripAsciiWhitespace(&token);
  RETURN_IF_ERROR(CheckLimit("bytes in a token", token.size(), kMaxNameBytes));
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return token;
  return InvalidArgument("a token is printable ASCII with no spaces");
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
  absl::StatusOr<std::string> token =
      TidyToken(std::string(absl::StripPrefix(text, "\xEF\xBB\xBF")));
  return token.ok() ? token : Annotate(token.status(), Quote(path));
}

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(const std::string pem, ReadCredentialFile(path));
  const size_t start = pem.find("-----BEGIN ");
  if (start == std::string::npos) return InvalidArgument("{} is not a PEM file", Quote(path));
  return pem.substr(start);
}

std::string SystemAuthorities() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

}  // namespace shardkeep
