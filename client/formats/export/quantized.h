// Telling which tensors mean something only together, so that none may be converted by itself.
//
// No format marks them, so this goes by what quantizers agree on: a scale has a word such as
// "scale" or "absmax" in its last name, and lies in the module of its weight or under its key.
// A wrong guess in one direction leaves a tensor as it was, and says so. In the other it would turn
// 0.04 into 448.
#pragma once

#include <span>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

// Ends the key of the value that describes a tensor subclass. Its inner tensors lie beside it.
inline constexpr std::string_view kSubclassSuffix = ".__tensor_subclass__";

// The keys of scaled or quantized weights, of their scales, of the inner tensors of subclasses, and
// of whatever is tied to those. They point into `entries`.
absl::flat_hash_set<std::string_view> FindQuantized(std::span<const StoredEntry> entries);

}  // namespace shardkeep::internal
