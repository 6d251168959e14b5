// Showing dotted keys as a tree.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::internal::cli {

struct TreeLine {
  // The branches, then the part of the key that the lines above do not give.
  std::string text;
  // Which of the keys this is. Nothing for a line that only groups others.
  std::optional<size_t> index;

  friend bool operator==(const TreeLine&, const TreeLine&) = default;
};

// Keys come in the order given, except as grouping moves them up. A group of one is not split off.
std::vector<TreeLine> KeyTree(std::span<const std::string_view> keys);

}  // namespace shardkeep::internal::cli
