#include "client/formats/import/series.h"

#include <algorithm>
#include <array>
#include <optional>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr auto kCheckpointExtensions = std::to_array<std::string_view>(
    {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npz", ".tar", ".json"});

// The name of the component that is `depth` above the path's last. Empty if there is none.
std::string ComponentName(const Path& path, int depth) {
  Path name = path.lexically_normal();
  if (!name.has_filename()) name = name.parent_path();
  for (int i = 0; i < depth; ++i) name = name.parent_path();
  name = name.filename();
  while (std::ranges::count(kCheckpointExtensions, name.extension().native()) > 0) {
    name = name.stem();
  }
  return name;
}

std::optional<int64_t> StepIn(const std::string& name) {
  for (const char* marker : {"step", "step=", "step-", "step_"}) {
    if (const std::optional<int64_t> step = NumberAfter(name, marker)) return step;
  }
  const std::string start = name.substr(0, name.find_last_not_of(kDigits) + 1);
  if (MatchesGlob("*[0-9].", start)) return std::nullopt;  // Such as a loss.
  return NumberAfter(name, start);
}

int NamingDepth(std::span<const std::string> paths) {
  // A glob may match just one path, and that should get the name that it would have among others.
  if (paths.size() == 1) {
    const bool is_above =
        !StepIn(ComponentName(paths[0], 0)) && MatchesGlob("*step*", ComponentName(paths[0], 1));
    return is_above ? 1 : 0;
  }
  for (int depth = 0;; ++depth) {
    const std::string first = ComponentName(paths[0], depth);
    const auto differs = [&](const Path& path) { return ComponentName(path, depth) != first; };
    if (std::ranges::any_of(paths, differs)) return depth;
    if (first.empty()) return 0;
  }
}

}  // namespace

absl::StatusOr<std::vector<SeriesMember>> InStepOrder(std::span<const std::string> paths) {
  std::vector<SeriesMember> series;
  if (paths.empty()) return series;
  const int depth = NamingDepth(paths);
  for (const std::string& path : paths) {
    const std::string name = ComponentName(path, depth);
    const std::optional<int64_t> step = StepIn(name);
    if (!step) {
      return InFile(path, InvalidArgument("{} does not end in a step; import this path by itself, "
                                          "as RUN/NAME",
                                          Quote(name)));
    }
    series.push_back({path, name, *step});
  }
  std::ranges::stable_sort(series, {}, &SeriesMember::step);
  const auto twin = std::ranges::adjacent_find(series, {}, &SeriesMember::step);
  if (twin == series.end()) return series;
  return InvalidArgument("{} and {} both have step {}", Quote(twin->path.native()),
                         Quote(std::next(twin)->path.native()), twin->step);
}

}  // namespace shardkeep::internal
