// Checks on descriptions that come from outside. Arithmetic on what passes them cannot overflow.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "shardkeep/entry.h"

namespace shardkeep {

// The size of a tensor, if its shape is valid and the size fits in 63 bits.
absl::StatusOr<int64_t> TensorBytes(const Dims& shape, int64_t element_bytes);

// That `box` lies inside a tensor of a valid `shape`. An empty box may lie anywhere past the
// origin, because frameworks place the shards of ranks with nothing to hold beyond the end.
absl::Status ValidateBox(const Box& box, const Dims& shape);

// Errors name the key.
absl::Status ValidateEntry(const Entry& entry);

// Whether ranks' copies of a valid entry are compared whole, and all kept if they differ.
bool KeepsDifferingReplicas(const Entry& entry);

}  // namespace shardkeep
