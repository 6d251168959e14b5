// Which large pieces have been asked for, so that only those worth it go through the page cache.
//
// Most checkpoints are read once, and filling the cache costs more CPU than the read itself. But
// once any piece of a save is wanted twice, it has replicas or is being loaded again, and the rest
// will be wanted twice too. So the disk is read at most twice, and about once by readers who start
// together.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <variant>

#include "common/limits.h"
#include "common/lru_cache.h"
#include "server/base/ids.h"

namespace shardkeep::server {

// Thread-safe.
class ReadHistory {
 public:
  // A smaller piece is better served by the kernel's read-ahead.
  static constexpr int64_t kLargeBytes = 1 * kMiB;

  // Notes a read of a whole piece, and returns whether it should bypass the cache.
  bool NoteRead(PackId pack, int64_t offset_bytes, int64_t length_bytes);

 private:
  // No two large pieces start in one stretch of kLargeBytes.
  struct Stretches {
    mutable std::array<std::atomic_flag, kMaxPackBytes / kLargeBytes + 1> read;
  };

  LruCache<PackId, Stretches> packs_{8 * kMiB};  // Most of a terabyte.
  LruCache<PackId, std::monostate> wanted_twice_{1 * kMiB};
};

}  // namespace shardkeep::server
