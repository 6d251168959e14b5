#include "client/cli/python.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "client/formats/paths.h"
#include "common/owned_fd.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

constexpr int kChannel = 3;
constexpr int kNotInstalled = 100;

// The working directory may be a stranger's model folder, so nothing is imported from it.
constexpr char kProgram[] = R"py(
import sys
sys.path = [entry for entry in sys.path if entry]
try:
    from shardkeep._handover import main
except ImportError as error:
    if error.name not in ("shardkeep", "shardkeep._handover"):
        raise
    sys.exit(100)
main(3)
)py";

std::string Interpreter(const Path& program) {
  const char* chosen = std::getenv("SHARDKEEP_PYTHON");  // NOLINT(concurrency-mt-unsafe)
  if (chosen != nullptr && *chosen != '\0') return chosen;
  const Path beside = program.parent_path() / "python3";
  return program.has_parent_path() && access(beside.c_str(), X_OK) == 0 ? beside : "python3";
}

absl::Status NotInstalled(const std::string& python, std::string_view why) {
  return Error(
      absl::StatusCode::kUnimplemented,
      "the torch, dcp and npz formats need the shardkeep Python package, but {} {}. Run "
      "\"pip install '.[torch]'\" in Shardkeep's source folder, or set SHARDKEEP_PYTHON to "
      "a Python that has it",
      Quote(python), why);
}

absl::StatusOr<pid_t> Spawn(std::string python, const OwnedFd& channel) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, channel.number(), kChannel);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);  // Keeps --json clean.
  std::string flag = "-c";
  std::string program = kProgram;
  const std::array<char*, 4> argv = {python.data(), flag.data(), program.data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawnp(&child, python.c_str(), &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return child;
  return NotInstalled(python, "cannot be run: " + std::generic_category().message(error));
}

// If the child has gone, its exit status says why.
void Send(const OwnedFd& channel, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = send(channel.number(), text.data(), text.size(), MSG_NOSIGNAL);
    if (count < 0) return;
    text.remove_prefix(count);
  }
}

// Returns the last message before the child closed the channel.
Json Listen(const OwnedFd& channel, const Progress& progress) {
  Json last;
  std::string unread;
  std::array<char, 4096> buffer{};
  while (true) {
    if (Interrupted()) shutdown(channel.number(), SHUT_WR);
    pollfd waiting{.fd = channel.number(), .events = POLLIN, .revents = 0};
    if (poll(&waiting, 1, /*timeout=*/100) <= 0) continue;
    const ssize_t count = read(channel.number(), buffer.data(), buffer.size());
    if (count <= 0) return last;
    unread.append(buffer.data(), count);
    for (size_t end = 0; (end = unread.find('\n')) != std::string::npos; unread.erase(0, end + 1)) {
      last = Json::Parse(std::string_view(unread).substr(0, end)).value_or(Json());
      const int64_t* done_bytes = last["done_bytes"].integer();
      const int64_t* total_bytes = last["total_bytes"].integer();
      if (done_bytes != nullptr && total_bytes != nullptr) progress(*done_bytes, *total_bytes);
    }
  }
}

Json Request(const Context& context, std::string_view method, Json::Object arguments) {
  arguments.emplace_back("timeout", absl::ToDoubleSeconds(context.call().timeout));
  const ClientOptions& options = context.client_options();
  const Json::Object connect = {{"address", options.address},
                                {"token", options.token},
                                {"tls", options.tls},
                                {"ca_cert", options.tls_ca_file},
                                {"client_cert", options.tls_cert_file},
                                {"client_key", options.tls_key_file}};
  return Json::Object{
      {"connect", connect}, {"method", method}, {"arguments", std::move(arguments)}};
}

}  // namespace

absl::StatusOr<Json> CallPython(const Context& context, std::string_view method,
                                Json::Object arguments, const Progress& progress) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::InternalError("cannot start Python: " + std::generic_category().message(errno));
  }
  const OwnedFd ours(ends[0]);
  const std::string python = Interpreter(context.program());
  ASSIGN_OR_RETURN(const pid_t child, Spawn(python, OwnedFd(ends[1])));
  Send(ours, Request(context, method, std::move(arguments)).Compact() + "\n");
  const Json reply = Listen(ours, progress);
  int exit = 0;
  waitpid(child, &exit, 0);

  if (!reply["result"].is_null()) return reply["result"];
  if (reply["code"].integer() != nullptr && reply["message"].text() != nullptr) {
    return MakeError(static_cast<absl::StatusCode>(*reply["code"].integer()),
                     *reply["message"].text());
  }
  if (Interrupted()) return absl::CancelledError("cancelled");
  if (WIFEXITED(exit) && WEXITSTATUS(exit) == kNotInstalled) {
    return NotInstalled(python, "cannot import it");
  }
  return Error(absl::StatusCode::kInternal, "{} ended with {} {}", Quote(python),
               WIFEXITED(exit) ? "exit code" : "signal",
               WIFEXITED(exit) ? WEXITSTATUS(exit) : WTERMSIG(exit));
}

Json PathJson(std::string_view path) { return Hex(path); }

}  // namespace shardkeep::internal::cli
