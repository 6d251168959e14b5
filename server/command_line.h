// What shardkeep-server was asked to do, by flags, the environment or a config file.
#pragma once

#include <string>
#include <variant>

#include "server/base/logging.h"
#include "server/server.h"

namespace shardkeep::server {

struct Invocation {
  enum class Command { kServe, kRebuild, kBackup, kToken, kCheck };

  Command command = Command::kServe;
  ServerOptions server;
  Level log_level = Level::kInfo;
  bool log_json = false;
  std::string role = "both";
  bool no_same_host = false;
  bool no_direct = false;
  absl::Duration shutdown_grace = absl::Seconds(25);
  std::string address_file;
  std::string exit_when_unused;
  // For kBackup.
  std::string backup_directory;
  // For kToken.
  std::string token_name;
  std::string token_right;
  std::string token_projects;
};

// An exit code, if it has printed help, the version or a usage error.
std::variant<Invocation, int> ParseCommandLine(int argc, char** argv);

}  // namespace shardkeep::server
