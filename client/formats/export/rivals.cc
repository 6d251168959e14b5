#include "client/formats/export/rivals.h"

#include <set>

#include "client/formats/dcp_sharding.h"
#include "client/formats/hf_index.h"

namespace shardkeep::internal {

std::vector<std::string> RivalsOf(const Path& folder, const std::string& subfolder,
                                  const WeightsName& name) {
  std::vector<std::string> globs;
  std::set<std::string> seen;
  const auto add = [&](const std::string& glob) {
    if (seen.insert(glob).second) globs.push_back(subfolder + glob);
  };
  for (const WeightsName& form : {name.AsSafetensors(), name}) {
    add(EscapeGlob(form.Index()));
    add(EscapeGlob(form.Single()));
    add(form.ShardGlob());
    const WeightMap listed = ReadIndex(folder / subfolder / form.Index()).value_or(WeightMap());
    for (const auto& [key, file] : listed) {
      if (file.ends_with("." + form.extension) && !Path(file).has_parent_path()) {
        add(EscapeGlob(file));
      }
    }
  }
  add(kRankFileGlob);
  return globs;
}

std::vector<std::string> DcpRivals() { return {".metadata", "__*.metadata", "*.distcp"}; }

}  // namespace shardkeep::internal
