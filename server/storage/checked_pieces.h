// The pieces from which parts were taken lately.
//
// A part has no digest of its own, so the whole piece must be read and checked. When a checkpoint
// is resharded, several ranks want parts of one piece at about the same time, and that is done
// once.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "common/limits.h"
#include "common/lru_cache.h"
#include "server/storage/file_system.h"
#include "transport/piece_read.h"

namespace shardkeep::server {

struct CheckedPiece {
  Bytes elements;
  std::shared_ptr<const void> owner;
  // What it was compressed with, or 0.
  int word_bytes = 0;
};

// Thread-safe.
class CheckedPieces {
 public:
  // The whole piece that `read` is of. `pack` is the blob called `pack_name`. Fails as
  // ReadElements. `is_read_once` keeps it out of the page cache, where that is quicker.
  absl::StatusOr<std::shared_ptr<const CheckedPiece>> Get(const std::string& pack_name,
                                                          const ReadableFile& pack,
                                                          const PieceRead& read, bool is_read_once);

 private:
  LruCache<std::string, CheckedPiece> pieces_{128 * kMiB};
};

}  // namespace shardkeep::server
