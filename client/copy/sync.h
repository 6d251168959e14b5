// Bringing a run or a checkpoint on one server up to date with one on another.
#pragma once

#include <string_view>

#include "shardkeep/admin.h"

namespace shardkeep::internal {

inline std::string_view SyncChangeName(SyncChange change) {
  if (change == SyncChange::kCopied) return "copied";
  return change == SyncChange::kUpdated ? "updated" : "passed_over";
}

// As Admin::Sync.
absl::Status Sync(const Client& from, std::string_view source, const Client& to,
                  std::string_view destination, const SyncOptions& options);

}  // namespace shardkeep::internal
