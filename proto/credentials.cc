#include "proto/credentials.h"

#include <cerrno>
#include <fstream>
#include <system_error>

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

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(const std::string pem, ReadCredentialFile(path));
  const size_t start = pem.find("-----BEGIN ");
  if (start == std::string::npos) return InvalidArgument("{} is not a PEM file", Quote(path));
  return pem.substr(start);
}

}  // namespace shardkeep
