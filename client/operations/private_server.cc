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

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/formats/input_file.h"
#include "client/rpc/connection.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr int64_t kLogTailBytes = 2000;
constexpr int kStartTries = 3;
constexpr char kUsersLock[] = "users.lock";

// A socket's path is limited to about 100 bytes. This one is short for any directory.
std::string SocketIn(const OwnedFd& folder) {
  return fmt::format("/proc/{}/fd/{}/socket", getpid(), folder.number());
}

bool IsListening(const OwnedFd& folder) {
  sockaddr_un address{.sun_family = AF_UNIX};
  SocketIn(folder).copy(address.sun_path, sizeof address.sun_path - 1);
  const OwnedFd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  return connect(probe.number(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 ||
         errno == EAGAIN;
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

  // Gives up, with a file that is not open, once there is `no_need`.
  absl::StatusOr<OwnedFd> Lock(
      const Path& path, int mode, absl::FunctionRef<bool()> no_need = [] { return false; }) const {
    OwnedFd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    if (!file.is_open()) return FileError(path, "open", errno);
    while (flock(file.number(), mode | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) return FileError(path, "lock", errno);
      if (no_need()) return OwnedFd(-1);
      RETURN_IF_ERROR(Pause());
    }
    return file;
  }

 private:
  const CallOptions& call_;
  const absl::Time deadline_;
};

absl::StatusOr<pid_t> Spawn(std::vector<std::string> words, const OwnedFd& folder, int log_flag) {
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
  posix_spawn_file_actions_addfchdir_np(&actions, folder.number());
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "server.log",
                                   O_WRONLY | O_CREAT | log_flag, 0600);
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

// How a child has ended, once it has.
enum class Ending { kNotYet, kFailed, kStopped };

std::shared_ptr<const std::atomic<Ending>> Reap(pid_t child) {
  const auto ending = std::make_shared<std::atomic<Ending>>(Ending::kNotYet);
  // Nothing joins this thread, because the server may well outlive the process.
  std::thread([child, ending] {
    int how = W_EXITCODE(EXIT_FAILURE, 0);
    while (waitpid(child, &how, 0) < 0 && errno == EINTR) continue;
    const bool stopped = WIFEXITED(how) ? WEXITSTATUS(how) == 0
                                        : WTERMSIG(how) == SIGTERM || WTERMSIG(how) == SIGKILL;
    *ending = stopped ? Ending::kStopped : Ending::kFailed;
  }).detach();
  return ending;
}

absl::Status CannotServe(const Path& directory, const absl::Status& why) {
  if (why.ok() || absl::IsCancelled(why)) return why;
  return Error(absl::IsDeadlineExceeded(why) ? why.code() : absl::StatusCode::kUnavailable,
               "cannot serve {}: {}", Quote(directory.native()), Message(why));
}

}  // namespace

absl::StatusOr<std::shared_ptr<PrivateServer>> PrivateServer::Join(const Path& directory,
                                                                   const Path& program,
                                                                   const CallOptions& call) {
  std::shared_ptr<PrivateServer> server;
  const auto join = [&] {
    std::error_code error;
    const Path path = std::filesystem::absolute(directory, error) / "private";
    if (!error) std::filesystem::create_directories(directory, error);
    if (error) return FileError(directory, "create", error.value());
    if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) return FileError(path, "create", errno);
    OwnedFd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!folder.is_open()) return FileError(path, "open", errno);
    // A server on its way out holds the exclusive lock until it is gone.
    ASSIGN_OR_RETURN(OwnedFd users, Waiter(call).Lock(path / kUsersLock, LOCK_SH));
    server = std::make_shared<PrivateServer>(path, program, std::move(folder), std::move(users));
    return server->StartUnlessListening(/*interrupted=*/false, call);
  };
  RETURN_IF_ERROR(CannotServe(directory, join()));
  return server;
}

absl::Status PrivateServer::StartUnlessListening(bool interrupted, const CallOptions& call) const {
  const Waiter waiter(call);
  const auto is_listening = [&] { return IsListening(folder_); };
  if (interrupted) {
    // A server stops listening first, and may take long to close its store.
    ASSIGN_OR_RETURN(const OwnedFd store,
                     waiter.Lock(path_.parent_path() / "lock", LOCK_SH, is_listening));
    flock(store.number(), LOCK_UN);
  }
  // The holder may be this very thread, if a signal's handler saves while a server is starting.
  ASSIGN_OR_RETURN(const OwnedFd starting,
                   waiter.Lock(path_ / "start.lock", LOCK_EX, is_listening));
  // Closing it would not do, if another thread has forked meanwhile.
  const absl::Cleanup unlock = [&] { flock(starting.number(), LOCK_UN); };
  if (!starting.is_open() || is_listening()) return absl::OkStatus();
  if (ftruncate(users_.number(), interrupted ? 1 : 0) != 0) return FileError(path_, "write", errno);

  // The signal that ended one server may end the next before it serves.
  for (int tries = 0; tries < kStartTries; ++tries) {
    unlinkat(folder_.number(), "address", 0);
    ASSIGN_OR_RETURN(const pid_t child,
                     Spawn({program_, "--data-dir", path_.parent_path(), "--listen", "unix:socket",
                            "--address-file", "address", "--exit-when-unused", kUsersLock},
                           folder_, interrupted ? O_APPEND : O_TRUNC));
    const std::shared_ptr<const std::atomic<Ending>> ending = Reap(child);
    while (*ending == Ending::kNotYet) {
      // The file alone may be another host's.
      if (faccessat(folder_.number(), "address", F_OK, 0) == 0 && is_listening()) {
        return absl::OkStatus();
      }
      RETURN_IF_ERROR(waiter.Pause());
    }
    if (*ending == Ending::kFailed) break;
  }
  return FailureIn(path_ / "server.log");
}

std::string PrivateServer::address() const { return "unix:" + SocketIn(folder_); }

absl::StatusOr<Client> PrivateServer::Connect() const {
  const auto revive = [weak = weak_from_this()](const CallOptions& call) {
    const std::shared_ptr<const PrivateServer> self = weak.lock();
    if (!self) return absl::FailedPreconditionError("the store has been closed");
    RETURN_IF_ERROR(self->CheckInPlace());
    return CannotServe(self->path_.parent_path(),
                       self->StartUnlessListening(/*interrupted=*/true, call));
  };
  ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection,
                   Connection::Create({.address = address()}, revive));
  return Client(std::move(connection));
}

absl::Status PrivateServer::CheckInPlace() const {
  if (users_.IsAt(path_ / kUsersLock)) return absl::OkStatus();
  return Error(
      absl::StatusCode::kFailedPrecondition,
      "the directory {} was removed or replaced after this store was opened; connect again",
      Quote(path_.parent_path().native()));
}

}  // namespace shardkeep::internal
