// Reads pieces straight from the packs of a server on this host.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "client/load/planned_read.h"
#include "common/owned_fd.h"
#include "transport/piece_read.h"

namespace shardkeep::internal {

// One for each thread. It holds one pack at a time, so give it reads in the order of their bytes.
class LentPacks {
 public:
  LentPacks(std::string_view project, CallMonitor& monitor, const Tick& tick)
      : project_(project), monitor_(monitor), tick_(tick) {}

  // False if the read is left to the server, which knows best what is wrong with a piece.
  absl::StatusOr<bool> Fill(const PlannedRead& planned);

 private:
  absl::Status Borrow(const std::string& pack_id);
  absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const;

  const std::string project_;
  CallMonitor& monitor_;
  const Tick& tick_;
  std::string pack_id_;
  std::optional<OwnedFd> pack_;
  ElementReader reader_;
};

}  // namespace shardkeep::internal
