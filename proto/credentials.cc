#include "proto/credentials.h"

#include <cerrno>
#include <fstream>
#include <system_error>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep {

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return "";
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    return InvalidArgument("cannot read {}: {}", Quote(path),
                           std::generic_category().message(errno));
  }
  std::string pem(4 * kMiB, '\0');
  pem.resize(file.read(pem.data(), std::ssize(pem)).gcount());
  const size_t start = pem.find("-----BEGIN ");
  if (start == std::string::npos || !file.eof()) {
    return InvalidArgument("{} is not a PEM file of under 4 MiB", Quote(path));
  }
  return pem.substr(start);
}

}  // namespace shardkeep
