#include "transport/routing.h"

#include "common/digest.h"

namespace shardkeep {

size_t ServerFor(std::string_view pack_id, std::span<const std::string> servers) {
  size_t best = 0;
  Digest highest;
  for (size_t i = 0; i < servers.size(); ++i) {
    const Digest score = Digest::Of(AsBytes(std::string(pack_id) + servers[i]));
    if (score.encoded() <= highest.encoded()) continue;
    highest = score;
    best = i;
  }
  return best;
}

}  // namespace shardkeep
