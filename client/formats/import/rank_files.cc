#include "client/formats/import/rank_files.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

// File names by rank, under what they have before the rank.
using RankSeries = std::map<std::string, std::map<int64_t, std::string>>;

RankSeries GroupByStart(std::span<const std::string> names) {
  RankSeries series;
  for (const std::string& name : names) {
    const std::string extension = Path(name).extension();
    if (extension != ".pt" && extension != ".pth" && extension != ".bin") continue;
    const std::string stem = Path(name).stem();
    const std::string start = stem.substr(0, stem.find_last_not_of(kDigits) + 1);
    const std::optional<int64_t> rank = NumberAfter(stem, start);
    if (rank && (start.ends_with("rank") || MatchesGlob("*rank[-_]", start))) {
      series[start].emplace(*rank, name);
    }
  }
  return series;
}

}  // namespace

absl::StatusOr<std::vector<Path>> FindRankFiles(const Path& folder,
                                                std::span<const std::string> names) {
  RankSeries series = GroupByStart(names);
  if (series.empty()) return std::vector<Path>();
  std::vector<std::string> firsts;
  for (const auto& [start, files] : series) firsts.push_back(files.begin()->second);
  if (series.size() > 1) {
    std::erase_if(series, [](const auto& item) { return !MatchesGlob("*model*", item.first); });
  }
  if (series.size() != 1) {
    return InFile(folder, InvalidArgument("cannot tell which per-rank files are the model's among "
                                          "{}; to store the folder as it is, pass --format files",
                                          QuoteSome(firsts)));
  }

  const auto& [start, files] = *series.begin();
  const int64_t last_rank =
      std::max(NumberAfter(start, "world_size_").value_or(0) - 1, files.rbegin()->first);
  std::vector<Path> paths;
  for (int64_t rank = 0; rank <= last_rank; ++rank) {
    if (!files.contains(rank)) {
      return InFile(folder, InvalidArgument("has {}, but no such file for rank {}",
                                            Quote(files.begin()->second), rank));
    }
    paths.push_back(folder / files.at(rank));
  }
  return paths;
}

}  // namespace shardkeep::internal
