// What a running command works with: the server, and the user.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cli/command.h"
#include "client/formats/json.h"
#include "shardkeep/client.h"

namespace shardkeep {
class PrivateServer;
}  // namespace shardkeep

namespace shardkeep::cli {

// From now on the first SIGINT, SIGTERM or SIGHUP cancels the command, which then cleans up. A
// second ends the process.
void CatchInterrupts();
bool Interrupted();

class Context {
 public:
  // Reads the global options. `program` is argv[0]. If --server is a directory, this joins or
  // starts its server.
  static absl::StatusOr<Context> Create(std::string program, const Arguments& arguments,
                                        StoreUse store);

  // As the user gave it.
  const std::string& server() const { return server_; }
  const std::string& program() const { return program_; }
  const ClientOptions& client_options() const { return client_options_; }
  const Client& client() const { return client_; }
  // Has the user's timeout, and stops on an interrupt.
  const CallOptions& call() const { return call_; }

  // Prints a result to standard output, in the form that the user chose.
  void Print(const std::function<Json()>& json, const std::function<std::string()>& text) const;
  bool json() const { return json_; }

 private:
  explicit Context(Client client) : client_(std::move(client)) {}

  std::shared_ptr<PrivateServer> private_server_;
  Client client_;
  std::string server_;
  std::string program_;
  ClientOptions client_options_;
  CallOptions call_;
  bool json_ = false;
};

// To standard output. main() notices a failure.
void Write(std::string_view text);

// To standard error.
void PrintError(const absl::Status& status, bool json);

}  // namespace shardkeep::cli
