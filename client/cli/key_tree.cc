#include "client/cli/key_tree.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace shardkeep::internal::cli {
namespace {

using Group = std::vector<size_t>;

class TreeWriter {
 public:
  explicit TreeWriter(std::span<const std::string_view> keys) : keys_(keys) {}

  // `members` agree on their first `shown` bytes, which the lines above give.
  void Write(const Group& members, size_t shown, const std::string& indent) {
    const std::vector<Group> groups = Split(members, shown);
    for (const Group& group : groups) {
      const bool last = &group == &groups.back();
      const std::string branch = shown == 0 ? "" : indent + (last ? "└─ " : "├─ ");
      const std::string_view key = keys_[group.front()];
      if (group.size() == 1) {
        lines_.push_back({fmt::format("{}{}", branch, key.substr(shown)), group.front()});
        continue;
      }
      const size_t dot = LastSharedDot(group);
      lines_.push_back({fmt::format("{}{}.", branch, key.substr(shown, dot - shown)), {}});
      Write(group, dot + 1, shown == 0 ? "" : indent + (last ? "   " : "│  "));
    }
  }

  std::vector<TreeLine> Finish() && { return std::move(lines_); }

 private:
  // By the next component. A key with no more dots is a group of its own.
  std::vector<Group> Split(const Group& members, size_t shown) const {
    std::vector<Group> groups;
    std::map<std::string_view, size_t> group_of;
    for (const size_t member : members) {
      const std::string_view rest = keys_[member].substr(shown);
      size_t index = groups.size();
      if (const size_t dot = rest.find('.'); dot != std::string_view::npos) {
        index = group_of.emplace(rest.substr(0, dot), index).first->second;
      }
      if (index == groups.size()) groups.emplace_back();
      groups[index].push_back(member);
    }
    return groups;
  }

  size_t LastSharedDot(const Group& group) const {
    std::string_view shared = keys_[group.front()];
    for (const size_t member : group) {
      shared = {shared.begin(), std::ranges::mismatch(shared, keys_[member]).in1};
    }
    return shared.rfind('.');
  }

  std::span<const std::string_view> keys_;
  std::vector<TreeLine> lines_;
};

}  // namespace

std::vector<TreeLine> KeyTree(std::span<const std::string_view> keys) {
  Group all(keys.size());
  std::iota(all.begin(), all.end(), 0);
  TreeWriter writer(keys);
  writer.Write(all, 0, "");
  return std::move(writer).Finish();
}

}  // namespace shardkeep::internal::cli
