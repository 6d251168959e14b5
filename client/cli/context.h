// What a running command works with: the server, and the user.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cli/command.h"
#include "client/formats/json.h"
#include "client/operations/private_server.h"
#include "shardkeep/client.h"

namespace shardkeep::internal::cli {

// From now on the first SIGINT, SIGTERM or SIGHUP cancels the command, which then cleans up. A
// second ends the process.
void CatchInterrupts();
bool Interrupted();

// What --server says, or else the default.
absl::StatusOr<std::string> UsualServer(const Arguments& arguments);

class Context {
 public:
  // Reads the global options. `program` is argv[0]. If --server is a directory, this joins or
  // starts its server.
  static absl::StatusOr<Context> Create(std::string program, const Arguments& arguments,
                                        StoreUse store);

  // For a command whose second name is on another server. It gets the same credentials.
  absl::Status AddSecond(const std::string& server, StoreUse store, Arguments arguments);
  // The context of the second name, which is this one unless AddSecond was called.
  const Context& second() const { return second_ ? *second_ : *this; }
  // How to show a name of this context's: as a URL, if the command uses two servers.
  std::string Shown(std::string_view name) const;

  // As the user gave it.
  const std::string& server() const { return server_; }
  const std::string& program() const { return program_; }
  const ClientOptions& client_options() const { return client_options_; }
  const Client& client() const { return client_; }
  // Another client of the same server, with that token in place of the user's.
  absl::StatusOr<Client> ConnectWith(const std::string& token) const;
  // Has the user's timeout, and stops on an interrupt.
  const CallOptions& call() const { return call_; }

  // Prints a result to standard output, in the form that the user chose.
  void Print(const std::function<Json()>& json, const std::function<std::string()>& text) const;
  bool json() const { return json_; }

 private:
  explicit Context(Client client) : client_(std::move(client)) {}

  std::shared_ptr<PrivateServer> private_server_;
  Client client_;
  std::shared_ptr<const Context> second_;
  bool is_one_of_two_ = false;
  std::string server_;
  std::string program_;
  ClientOptions client_options_;
  CallOptions call_;
  bool json_ = false;
};

// To standard output. main() notices a failure.
void Write(std::string_view text);

// Both to standard error. An empty warning is not printed.
void PrintWarning(std::string_view text);
void PrintError(const absl::Status& status, bool json);

}  // namespace shardkeep::internal::cli
