#include "server/upkeep/fragments.h"

#include <algorithm>
#include <map>

#include "common/limits.h"

namespace shardkeep::server {
namespace {

// Past this, what it costs to open a pack is lost in what it costs to read it.
constexpr int64_t kSmallBytes = 16 * kMiB;
constexpr size_t kMostGenerations = 3;
constexpr int64_t kGrowth = 8;

struct Generation {
  int64_t bytes = 0;
  std::vector<PackId> packs;
};

std::vector<Generation> SmallestFirst(std::span<const PackSize> used, int64_t pack_bytes) {
  std::map<PackId, Generation> by_writer;
  for (const PackSize& pack : used) {
    // Any two must fit in one.
    if (pack.bytes >= std::min(kSmallBytes, pack_bytes / 2) || pack.pieces > kMaxPackPieces / 2)
      continue;
    Generation& generation = by_writer[pack.id.Group()];
    generation.bytes += pack.bytes;
    generation.packs.push_back(pack.id);
  }
  std::vector<Generation> generations;
  generations.reserve(by_writer.size());
  for (auto& [writer, generation] : by_writer) generations.push_back(std::move(generation));
  std::ranges::sort(generations, {}, &Generation::bytes);
  return generations;
}

}  // namespace

std::vector<PackId> ChooseFragments(std::span<const PackSize> used, int64_t pack_bytes) {
  const std::vector<Generation> generations = SmallestFirst(used, pack_bytes);
  if (generations.size() <= kMostGenerations) return {};
  size_t due = 0;
  int64_t below_bytes = 0;
  for (size_t i = 0; i < generations.size(); below_bytes += generations[i++].bytes) {
    if (generations[i].bytes < kGrowth * below_bytes) due = i + 1;
  }
  std::vector<PackId> chosen;
  for (const Generation& generation : std::span(generations).first(due)) {
    chosen.insert(chosen.end(), generation.packs.begin(), generation.packs.end());
  }
  return chosen;
}

}  // namespace shardkeep::server
