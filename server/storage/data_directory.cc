#include "server/storage/data_directory.h"

#include <fcntl.h>

#include <filesystem>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "server/storage/local_blob_store.h"

namespace shardkeep::server {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kWatchEvery = absl::Milliseconds(100);
// Long enough for a server that is on its way out.
constexpr int kLockTries = 200;
constexpr absl::Duration kBetweenTries = absl::Milliseconds(10);

// A new directory's name must be as durable as what is committed inside it.
absl::Status MakeDirectories(const fs::path& directory) {
  if (std::error_code ignored; fs::is_directory(directory, ignored)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeDirectories(directory.parent_path()));
  RETURN_IF_ERROR(PosixFileSystem().MakeDirectory(directory));
  return PosixFileSystem().SyncDirectory(directory.parent_path());
}

absl::Status LockSoon(const Descriptor& file) {
  for (int tries = 1;; ++tries) {
    absl::Status locked = file.TryLock();
    if (!absl::IsFailedPrecondition(locked) || tries == kLockTries) return locked;
    absl::SleepFor(kBetweenTries);
  }
}

// A store on a full disk must start, so that it can be emptied.
absl::StatusOr<HostClaim> ClaimEvenIfFull(const Descriptor& directory) {
  absl::StatusOr<HostClaim> claim = HostClaim::Make(directory);
  if (!absl::IsResourceExhausted(claim.status())) return claim;
  unlinkat(directory.get(), kBallastName, 0);
  return HostClaim::Make(directory);
}

}  // namespace

absl::StatusOr<std::unique_ptr<DataDirectory>> DataDirectory::Take(const std::string& name,
                                                                   OnLoss on_loss) {
  const auto take = [&]() -> absl::StatusOr<std::unique_ptr<DataDirectory>> {
    RETURN_IF_ERROR(MakeDirectories(fs::absolute(name)));
    ASSIGN_OR_RETURN(Descriptor directory, Descriptor::Open(name, O_RDONLY | O_DIRECTORY));
    // Not every file system can lock a directory.
    if (const absl::Status own = LockSoon(directory); absl::IsFailedPrecondition(own)) return own;
    ASSIGN_OR_RETURN(Descriptor lock,
                     Descriptor::Open(directory.PinnedPath() + "/lock", O_RDWR | O_CREAT));
    RETURN_IF_ERROR(LockSoon(lock));
    ASSIGN_OR_RETURN(HostClaim claim, ClaimEvenIfFull(directory));
    return std::make_unique<DataDirectory>(std::move(directory), std::move(lock), std::move(claim),
                                           std::move(on_loss));
  };
  absl::StatusOr<std::unique_ptr<DataDirectory>> taken = take();
  if (!absl::IsFailedPrecondition(taken.status())) return taken;
  return Annotate(taken.status(), "another server is using " + Quote(name));
}

DataDirectory::DataDirectory(Descriptor directory, Descriptor lock, HostClaim claim, OnLoss on_loss)
    : directory_(std::move(directory)),
      lock_(std::move(lock)),
      claim_(std::move(claim)),
      renewer_(std::make_unique<Periodic>(HostClaim::kRenewEvery, [this] { claim_.Renew(); })),
      watcher_(std::make_unique<Periodic>(kWatchEvery, [this, on_loss = std::move(on_loss)] {
        if (const absl::Status held = CheckHeld(); !held.ok()) on_loss(held);
      })) {}

DataDirectory::~DataDirectory() {
  watcher_ = nullptr;
  renewer_ = nullptr;
  if (CheckHeld().ok()) claim_.Withdraw();
}

absl::Status DataDirectory::CheckHeld() const {
  if (directory_.IsInPlace() && lock_.IsInPlace() && claim_.file().IsInPlace()) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kUnavailable,
               "the data directory {} was removed, replaced or taken over by another host",
               Quote(directory_.path()));
}

}  // namespace shardkeep::server
