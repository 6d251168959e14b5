// Watching a long operation.
#pragma once

#include <cstdint>
#include <functional>

#include "shardkeep/client.h"

namespace shardkeep::internal {

// Hears how many bytes are done, out of how many, or out of 0 if that is unknown. May be empty.
using Progress = std::function<void(int64_t done_bytes, int64_t total_bytes)>;

// `call`, also telling `progress` of a save or load of `total_bytes`.
inline CallOptions WithProgress(const CallOptions& call, const Progress& progress,
                                int64_t total_bytes) {
  return {.timeout = call.timeout, .keep_going = [=](int64_t done_bytes) {
            if (progress) progress(done_bytes, total_bytes);
            return !call.keep_going || call.keep_going(done_bytes);
          }};
}

}  // namespace shardkeep::internal
