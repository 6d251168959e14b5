// A data directory that this process has to itself.
//
// Everything in it is reached through a descriptor, so nothing that later takes the directory's
// name can be written to or deleted from. It is locked three times over: the directory itself,
// which stays locked even if it is emptied; the file `lock`, which is all that earlier releases
// look at and is what a network file system can lock; and a HostClaim.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/base/threads.h"
#include "server/storage/host_claim.h"

namespace shardkeep::server {

// Thread-safe.
class DataDirectory {
 public:
  // Is given CheckHeld's failure, on another thread, moments after it first would fail.
  using OnLoss = std::function<void(const absl::Status&)>;

  // Makes the directory if need be. FAILED_PRECONDITION if another server has it.
  static absl::StatusOr<std::unique_ptr<DataDirectory>> Take(const std::string& name,
                                                             OnLoss on_loss);
  DataDirectory(Descriptor directory, Descriptor lock, HostClaim claim, OnLoss on_loss);
  ~DataDirectory();

  // Leads to the directory that was opened, wherever that is now.
  std::string path() const { return directory_.PinnedPath(); }

  // UNAVAILABLE once it has been removed, renamed, emptied or taken over.
  absl::Status CheckHeld() const;

 private:
  const Descriptor directory_;
  const Descriptor lock_;
  const HostClaim claim_;
  std::unique_ptr<Periodic> renewer_;
  std::unique_ptr<Periodic> watcher_;
};

}  // namespace shardkeep::server
