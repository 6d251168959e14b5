// Sharing a numbered list of tasks out among a few threads.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace shardkeep {

// Runs `task` for each number below `count`, on this thread and up to `threads` in all. Once one
// fails, no more are begun, and a failure is returned.
absl::Status ParallelFor(size_t count, size_t threads,
                         absl::FunctionRef<absl::Status(size_t)> task);

}  // namespace shardkeep
