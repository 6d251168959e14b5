// How fast long work may go, and whether it should go on.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"

namespace shardkeep::server {

// Called after each piece with its size. It may sleep, and an error ends the work.
using Pace = std::function<absl::Status(int64_t bytes)>;

inline absl::Status FullSpeed(int64_t /*bytes*/) { return absl::OkStatus(); }

}  // namespace shardkeep::server
