// From the wire's messages to the client's public types.
#pragma once

#include "shardkeep/client.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep::internal {

inline CheckpointInfo InfoFromProto(const v1::Checkpoint& checkpoint) {
  return {.name = checkpoint.name(),
          .version = checkpoint.version(),
          .step = checkpoint.has_step() ? std::optional(checkpoint.step()) : std::nullopt,
          .labels = {checkpoint.labels().begin(), checkpoint.labels().end()},
          .commit_time = absl::FromUnixMicros(checkpoint.commit_time_us()),
          .world_size = static_cast<int>(checkpoint.world_size()),
          .entries = static_cast<int64_t>(checkpoint.entries()),
          .logical_bytes = static_cast<int64_t>(checkpoint.logical_bytes()),
          .stored_bytes = static_cast<int64_t>(checkpoint.stored_bytes()),
          .pinned = checkpoint.pinned(),
          .tags = {checkpoint.tags().begin(), checkpoint.tags().end()},
          .parent = checkpoint.parent(),
          .rewound_from = checkpoint.rewound_from(),
          .content_id =
              checkpoint.original_id() != 0 ? checkpoint.original_id() : checkpoint.manifest_id()};
}

}  // namespace shardkeep::internal
