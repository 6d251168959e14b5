// Copies a data directory that a server may be using.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace shardkeep::server {

// Makes `destination`, which must not exist, a data directory that holds the store as of one log
// record, and returns that record's number. It appears only once it is whole and durable. On one
// file system the two share their files by hard links. Nothing in `source` changes.
absl::StatusOr<uint64_t> BackUp(const std::string& source, const std::string& destination);

}  // namespace shardkeep::server
