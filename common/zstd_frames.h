// zstd, with a context for each thread.
#pragma once

#include <optional>

#include "common/bytes.h"

namespace shardkeep {

enum class Redundancy : uint8_t {
  kRepeats,
  // Some bytes are more common than others, but short repeats are chance. Looking for them would
  // cost time, and more bits than Huffman codes.
  kFrequencies,
};

// Writes one frame at the front of `room`, and gives its length. Nothing if it does not fit.
std::optional<size_t> Deflate(Bytes bytes, Redundancy redundancy, MutableBytes room);

// Decodes frames that lie end to end, and gives their length. Nothing if they are malformed or do
// not fit.
std::optional<size_t> Inflate(Bytes frames, MutableBytes room);

}  // namespace shardkeep
