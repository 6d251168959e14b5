// Which data server the reads of a pack go to.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep {

// An index into `servers`, which is not empty. This is rendezvous hashing: the order of the list
// does not matter, and a server that comes or goes moves only its own share of the packs.
size_t ServerFor(std::string_view pack_id, std::span<const std::string> servers);

}  // namespace shardkeep
