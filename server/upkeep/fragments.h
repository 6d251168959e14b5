// Chooses small packs to merge, so that a checkpoint's load does not grow with its run's history.
//
// A save that changes little leaves one small pack, and every later checkpoint reuses it. The packs
// that one save or one merge wrote are a generation. When a checkpoint lies in too many, the
// smallest are merged until each that is left is several times as large as all those below it. So
// the generations stay few, and a byte is rewritten only a few times before its pack is no longer
// small. A checkpoint that reuses nothing is one generation, however many small packs it has.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/base/ids.h"

namespace shardkeep::server {

struct PackSize {
  PackId id;
  int64_t bytes = 0;
  int64_t pieces = 0;
};

// Of the packs that one checkpoint uses, those that are due. `pack_bytes` is the size to aim for.
std::vector<PackId> ChooseFragments(std::span<const PackSize> used, int64_t pack_bytes);

}  // namespace shardkeep::server
