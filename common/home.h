// The ~ that a shell leaves alone after an equals sign, and that a config file never expands.
#pragma once

#include <cstdlib>
#include <string>

namespace shardkeep {

// Otherwise a store would quietly be made in a folder named ~.
inline std::string ExpandHome(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && (path + '/').starts_with("~/") ? home + path.substr(1) : path;
}

}  // namespace shardkeep
