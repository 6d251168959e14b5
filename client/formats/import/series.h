// Naming and ordering the checkpoints of one run, from their paths.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {

struct SeriesMember {
  Path path;
  // The NAME of RUN/NAME.
  std::string name;
  int64_t step = 0;
};

// A name is the path's last component without a checkpoint file's extension, or the nearest one
// that tells the paths apart, as in global_step_10/actor. The step is the number after "step" in
// the name, or else the whole number that ends it. Refuses a name with neither, and a repeated
// step.
absl::StatusOr<std::vector<SeriesMember>> InStepOrder(std::span<const std::string> paths);

}  // namespace shardkeep::internal
