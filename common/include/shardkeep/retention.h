// The rules for which of a run's checkpoints to keep.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace shardkeep {

// Keeps the checkpoints that any rule keeps, pinned and tagged ones, and the latest. A rule set to
// 0 is off, and with every rule off everything is kept.
struct Retention {
  // In commit order.
  int keep_last = 0;
  // Those whose step is a multiple of this.
  int64_t keep_every_steps = 0;
  // By the number in `best_label`. Checkpoints without one do not compete; the newer wins a tie.
  int keep_best = 0;
  std::string best_label = {};
  bool best_is_highest = false;
  // Rounded up to seconds.
  absl::Duration keep_within = {};
  // With `keep_best`: those that do not have `best_label` yet.
  bool keep_unscored = false;

  friend bool operator==(const Retention&, const Retention&) = default;
};

}  // namespace shardkeep
