// Rewrites the live pieces of sparse or small packs into a new one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "server/catalog/inspector.h"
#include "server/catalog/ledger.h"
#include "server/storage/pack.h"

namespace shardkeep::server {

struct SparsePack {
  v1::PackRecord record;
  std::shared_ptr<const PackIndex> index;
  PieceSets live;
  int64_t live_bytes = 0;
  int64_t live_pieces = 0;
  // False if it is only small, so that rewriting it gains nothing unless others go with it.
  bool is_due_alone = false;
};

// The packs are of one project, and no other compaction or search for orphans is running. The new
// pack is durable before the record that moves the pieces and condemns the old packs. Returns its
// size. DATA_LOSS if a piece is damaged, which is then on record and nothing has moved.
absl::StatusOr<int64_t> Compact(std::span<const SparsePack> packs, BlobStore& blobs,
                                const Catalog& catalog, Ledger& ledger, Inspector& inspector,
                                const Pace& pace);

}  // namespace shardkeep::server
