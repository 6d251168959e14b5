#include "server/storage/host_claim.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::server {
namespace {

constexpr int kLooks = 20;
constexpr absl::Duration kBetweenLooks = absl::Milliseconds(250);

// Servers that give the same answer see each other's locks: they share a kernel and a mount.
absl::StatusOr<std::string> LockDomain(const Descriptor& directory) {
  ASSIGN_OR_RETURN(const struct stat info, directory.Examine());
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return fmt::format("{}\n{} {}\n", host.data(), boot, info.st_dev);
}

struct Sighting {
  // Empty if the disk had no room for it.
  std::string domain;
  absl::Time renewed;

  friend bool operator==(const Sighting&, const Sighting&) = default;
};

// Opens the file anew, which is what makes NFS ask its server.
absl::StatusOr<Sighting> Look(const std::string& path) {
  ASSIGN_OR_RETURN(const Descriptor file, Descriptor::Open(path, O_RDONLY));
  ASSIGN_OR_RETURN(const struct stat info, file.Examine());
  Sighting seen{std::string(std::min<size_t>(info.st_size, 1024), '\0'),
                absl::TimeFromTimespec(info.st_mtim)};
  RETURN_IF_ERROR(file.ReadAt(0, AsMutableBytes(seen.domain)));
  return seen;
}

// Compares the holder's times only with each other, so the hosts' clocks need not agree.
absl::Status CheckAbandoned(const std::string& path, const std::string& domain) {
  ASSIGN_OR_RETURN(const Sighting first, Look(path));
  if (first.domain == domain) return absl::OkStatus();  // We have the lock that it had.
  for (int look = 0; look < kLooks; ++look) {
    absl::SleepFor(kBetweenLooks);
    ASSIGN_OR_RETURN(const Sighting now, Look(path));
    if (now == first) continue;
    return Error(absl::StatusCode::kFailedPrecondition,
                 "it runs on the host {}; hosts share a store by connecting to one server",
                 Quote(now.domain.substr(0, now.domain.find('\n'))));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HostClaim> HostClaim::Make(const Descriptor& directory) {
  const std::string path = directory.PinnedPath() + "/owner";
  ASSIGN_OR_RETURN(const std::string domain, LockDomain(directory));
  for (;;) {
    absl::StatusOr<Descriptor> file = Descriptor::Open(path, O_WRONLY | O_CREAT | O_EXCL);
    if (file.ok()) {
      // The text only saves time, so a full disk does not keep the server from starting.
      if (write(file->get(), domain.data(), domain.size()) > 0) fdatasync(file->get());
      return HostClaim(*std::move(file));
    }
    if (!absl::IsAlreadyExists(file.status())) return file.status();
    absl::Status cleared = CheckAbandoned(path, domain);
    if (cleared.ok()) cleared = Checked(unlink(path.c_str()), "remove", path);
    if (!absl::IsNotFound(cleared)) RETURN_IF_ERROR(cleared);
  }
}

void HostClaim::Renew() const { futimens(file_.get(), nullptr); }

void HostClaim::Withdraw() const { unlink(file_.path().c_str()); }

}  // namespace shardkeep::server
