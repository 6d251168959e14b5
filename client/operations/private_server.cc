#include "client/operations/private_server.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <atomic>
#include <cerrno>
#include <memory>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/formats/input_file.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep {
namespace {

constexpr int64_t kLogTailBytes = 2000;

// A socket's path is limited to about 100 bytes. This one is short for any directory.
std::string SocketIn(const OwnedFd& folder) {
  return fmt::format("/proc/{}/fd/{}/socket", getpid(), folder.number());
}

bool IsListening(const OwnedFd& folder) {
  sockaddr_un address{.sun_family = AF_UNIX};
  SocketIn(folder).copy(address.sun_path, sizeof address.sun_path - 1);
  const OwnedFd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return connect(probe.number(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

// Waits in short steps, for as long as the call allows.
class Waiter {
 public:
  explicit Waiter(const CallOptions& call) : call_(call), deadline_(absl::Now() + call.timeout) {}

  absl::Status Pause() const {
    if (call_.keep_going && !call_.keep_going(0)) return absl::CancelledError("cancelled");
    if (absl::Now() > deadline_) {
      return absl::DeadlineExceededError(
          "its server did not start in time; see private/server.log");
    }
    absl::SleepFor(absl::Milliseconds(5));
    return absl::OkStatus();
  }

  absl::StatusOr<OwnedFd> Lock(const Path& path, int mode) const {
    OwnedFd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    if (!file.is_open()) return FileError(path, "open", errno);
    while (flock(file.number(), mode | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) return FileError(path, "lock", errno);
      RETURN_IF_ERROR(Pause());
    }
    return file;
  }

 private:
  const CallOptions& call_;
  const absl::Time deadline_;
};

absl::StatusOr<pid_t> Spawn(std::vector<std::string> words, const Path& folder) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  // The settings in the environment are meant for other servers, and may name their bucket.
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("SHARDKEEP_")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "server.log",
                                   O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  // In a session of its own, so that Ctrl-C leaves it up for a last save.
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, argv[0], &actions, &attributes, argv.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return FileError(words.front(), "run", error);
  return child;
}

absl::Status FailureIn(const Path& log) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(log));
  const int64_t start = std::max<int64_t>(file.size_bytes() - kLogTailBytes, 0);
  ASSIGN_OR_RETURN(const std::string tail, file.ReadText(start, kLogTailBytes));
  return absl::UnavailableError(absl::StripAsciiWhitespace(tail));
}

absl::Status Start(const Path& program, const Path& folder, const Waiter& waiter) {
  const Path ready = folder / "address";
  unlink(ready.c_str());
  ASSIGN_OR_RETURN(const pid_t child,
                   Spawn({program, "--data-dir", folder.parent_path(), "--listen", "unix:socket",
                          "--address-file", ready, "--exit-when-unused", folder / "users.lock"},
                         folder));
  // Nothing joins this thread, because the server may well outlive the process.
  const auto ended = std::make_shared<std::atomic<bool>>(false);
  std::thread([child, ended] {
    while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
    *ended = true;
  }).detach();
  while (access(ready.c_str(), F_OK) != 0) {
    if (*ended) return FailureIn(folder / "server.log");
    RETURN_IF_ERROR(waiter.Pause());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PrivateServer> PrivateServer::Join(const Path& directory, const Path& program,
                                                  const CallOptions& call) {
  const auto join = [&]() -> absl::StatusOr<PrivateServer> {
    std::error_code error;
    const Path path = std::filesystem::absolute(directory, error) / "private";
    if (!error) std::filesystem::create_directories(directory, error);
    if (error) return FileError(directory, "create", error.value());
    if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) return FileError(path, "create", errno);
    OwnedFd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!folder.is_open()) return FileError(path, "open", errno);

    const Waiter waiter(call);
    // A server on its way out holds the exclusive lock until it is gone.
    ASSIGN_OR_RETURN(OwnedFd users, waiter.Lock(path / "users.lock", LOCK_SH));
    ASSIGN_OR_RETURN(const OwnedFd starting, waiter.Lock(path / "start.lock", LOCK_EX));
    if (!IsListening(folder)) RETURN_IF_ERROR(Start(program, path, waiter));
    return PrivateServer(std::move(folder), std::move(users));
  };
  absl::StatusOr<PrivateServer> joined = join();
  const absl::Status& status = joined.status();
  if (status.ok() || absl::IsCancelled(status)) return joined;
  return Error(absl::IsDeadlineExceeded(status) ? status.code() : absl::StatusCode::kUnavailable,
               "cannot serve {}: {}", Quote(directory.native()), Message(status));
}

std::string PrivateServer::address() const { return "unix:" + SocketIn(folder_); }

}  // namespace shardkeep
