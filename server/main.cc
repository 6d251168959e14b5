// shardkeep-server.
#include <fcntl.h>
#include <grpc/support/log.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "common/descriptors.h"
#include "common/status.h"
#include "common/text.h"
#include "server/backup.h"
#include "server/base/version.h"
#include "server/check.h"
#include "server/command_line.h"
#include "server/shutdown.h"
#include "server/storage/data_directory.h"
#include "server/store/store.h"
#include "transport/credentials.h"

// Read by jemalloc. It returns a buffer of 8 MiB or more to the kernel at once unless told not to,
// and faulting such pages in again is as slow as the copy that fills them. Each arena keeps its
// own peak of gRPC's buffers, so four would take three times the memory. By default it will not
// cut a small buffer from a much larger free one, and takes fresh pages instead.
extern "C" {
[[gnu::visibility("default")]] const char* malloc_conf =
    "oversize_threshold:0,background_thread:true,narenas:1,lg_extent_max_active_fit:20";
}

namespace shardkeep::server {
namespace {

namespace fs = std::filesystem;

// Points `options` at the directory. Should that be lost, the process exits there and then, since
// even closing the catalog would write to it.
absl::StatusOr<std::unique_ptr<DataDirectory>> TakeDirectory(StoreOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<DataDirectory> directory,
                   DataDirectory::Take(options.directory, [](const absl::Status& why) {
                     Log(Level::kError, "stopping", {{"error", why}});
                     std::_Exit(EXIT_FAILURE);
                   }));
  options.directory = directory->path();
  options.check_directory = std::bind_front(&DataDirectory::CheckHeld, directory.get());
  return directory;
}

absl::Status WriteAddress(const std::string& path, const std::string& address) {
  const std::string unfinished = path + ".tmp";
  if (!(std::ofstream(unfinished) << address << '\n' << std::flush))
    return ErrnoError("write", unfinished);
  return Checked(std::rename(unfinished.c_str(), path.c_str()), "write", path);
}

// Returns whether it is time to stop because the last user has gone. `users` is then locked.
bool AwaitStop(Shutdown& shutdown, const std::optional<Descriptor>& users) {
  while (shutdown.Sleep(users ? absl::Milliseconds(100) : absl::Hours(1))) {
    if (!users) continue;
    if (!users->IsInPlace()) break;  // New users could not be counted.
    if (users->TryLock().ok()) return true;
  }
  return false;
}

// A user who starts a server in the middle of a call says so by making this file longer. Otherwise
// the users went when the last server did, and no interrupted job will return.
bool HasInterruptedUsers(const Descriptor& users) {
  const absl::StatusOr<struct stat> info = users.Examine();
  return !info.ok() || info->st_size > 0;
}

// A server that lives only as long as a script might otherwise never get to collect.
void CollectBriefly(Store& store) {
  const absl::Time end = store.clock.Steady() + absl::Seconds(1);
  const Pace pace = [&](int64_t) {
    return store.clock.Steady() < end ? absl::OkStatus() : absl::CancelledError("out of time");
  };
  store.collector->StopWaiting();
  store.collector->Collect(Collector::Reach::kEverything, /*dry_run=*/false, pace).IgnoreError();
}

absl::Status Serve(const Invocation& asked) {
  Shutdown shutdown(asked.shutdown_grace);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGHUP, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  RaiseDescriptorLimit();  // Each rank has several connections.

  std::optional<Descriptor> users;  // Released last, so that the next user finds the rest free.
  ServerOptions options = asked.server;
  ASSIGN_OR_RETURN(const auto directory, TakeDirectory(options.store));
  if (!asked.exit_when_unused.empty()) {
    ASSIGN_OR_RETURN(Descriptor file, Descriptor::Open(asked.exit_when_unused, O_RDWR | O_CREAT));
    users.emplace(std::move(file));
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(options));
  Log(Level::kInfo, "serving",
      {{"address", server->address()},
       {"data", asked.server.store.directory},
       {"version", Version()}});
  const bool is_private = users && asked.server.store.bucket.url.empty();
  if (is_private && !HasInterruptedUsers(*users)) server->store().collector->StopWaiting();
  if (!asked.address_file.empty()) {
    RETURN_IF_ERROR(WriteAddress(asked.address_file, server->address()));
  }

  const bool unused = AwaitStop(shutdown, users);
  Shutdown::Begin();
  Log(Level::kInfo, "stopping");
  server->Drain(unused ? absl::ZeroDuration() : asked.shutdown_grace);
  if (unused && is_private) CollectBriefly(server->store());
  return absl::OkStatus();
}

absl::Status Rebuild(StoreOptions options) {
  if (struct stat info{};
      geteuid() == 0 && stat(options.directory.c_str(), &info) == 0 && info.st_uid != 0) {
    return InvalidArgument("the server could not open what root wrote in {}; rebuild as user {}",
                           Quote(options.directory), info.st_uid);
  }
  ASSIGN_OR_RETURN(const auto directory, TakeDirectory(options));
  ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, Store::Open(options));
  ASSIGN_OR_RETURN(const v1::AppliedRow totals, store->catalog.Applied());
  fmt::print("Rebuilt the catalog. Checkpoints: {}.\n", totals.checkpoints());
  return absl::OkStatus();
}

absl::Status AddToken(const Invocation& asked) {
  const std::string& path = asked.server.token_file;
  ASSIGN_OR_RETURN(const NewToken made,
                   MakeToken(asked.token_name, asked.token_right, asked.token_projects));
  std::ofstream file(path, std::ios::app);
  if (!file) return ErrnoError("write", path);
  ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
  RETURN_IF_ERROR(Annotate(ParseTokenFile(text).status(), Quote(path)));
  file << (text.empty() || text.ends_with('\n') ? "" : "\n") << made.line << '\n' << std::flush;
  if (!file) return ErrnoError("write", path);
  fmt::print("{}\n", made.token);
  return absl::OkStatus();
}

absl::Status Run(const Invocation& asked) {
  ConfigureLogging(asked.log_level, asked.log_json);
  gpr_set_log_function([](gpr_log_func_args* line) {
    Log(line->severity == GPR_LOG_SEVERITY_ERROR ? Level::kWarning : Level::kInfo, "grpc",
        {{"message", line->message}});
  });
  if (asked.command == Invocation::Command::kToken) return AddToken(asked);
  if (asked.command == Invocation::Command::kServe) return Serve(asked);
  if (asked.command == Invocation::Command::kCheck) {
    ConfigureLogging(Level::kOff, /*json=*/false);  // It says each thing itself.
    return CheckStorage(asked.server.store);
  }
  if (!asked.server.store.bucket.url.empty()) {
    if (asked.command == Invocation::Command::kRebuild) return Rebuild(asked.server.store);
    return InvalidArgument(
        "backup copies a local store; for a bucket, use the bucket's own replication");
  }
  const std::string& directory = asked.server.store.directory;
  if (std::error_code ignored; !fs::is_directory(directory + "/log", ignored)) {
    return NotFound("{} is not a data directory", Quote(directory));
  }
  if (asked.command == Invocation::Command::kRebuild) return Rebuild(asked.server.store);
  ASSIGN_OR_RETURN(const uint64_t version, BackUp(directory, asked.backup_directory));
  fmt::print("Backed up the store as of version {}.\n", version);
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardkeep::server

int main(int argc, char** argv) {
  // With this on, gRPC 1.51 ignores its limit on a connection's read buffer.
  setenv("GRPC_EXPERIMENTS", "-tcp_read_chunks", /*replace=*/0);
  const auto parsed = shardkeep::server::ParseCommandLine(argc, argv);
  if (const int* exit_code = std::get_if<int>(&parsed)) return *exit_code;
  const absl::Status status =
      shardkeep::server::Run(std::get<shardkeep::server::Invocation>(parsed));
  if (!status.ok()) fmt::print(stderr, "shardkeep-server: {}\n", shardkeep::Message(status));
  return status.ok() ? 0 : 1;
}
