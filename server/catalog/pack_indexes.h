// From a piece's origin to the index of the pack that now holds it.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/lru_cache.h"
#include "server/catalog/catalog.h"
#include "server/storage/pack.h"

namespace shardkeep::server {

// Thread-safe. A pack never changes, so its index is read once, however many ask at the same
// moment, and then cached.
class PackIndexes {
 public:
  PackIndexes(BlobStore& blobs, const Catalog& catalog, int64_t cache_bytes)
      : blobs_(blobs), catalog_(catalog), cache_bytes_(cache_bytes), cache_(cache_bytes) {}

  // DATA_LOSS if the pack is damaged or gone.
  absl::StatusOr<std::shared_ptr<const PackIndex>> Get(std::string_view project, PackId origin);
  // Null if Get would have to read.
  std::shared_ptr<const PackIndex> FindCached(std::string_view project, PackId origin);
  // Offers an index that the caller has read anyway, as one of a set with that many pieces in all.
  // A set that does not fit would only push everything else out.
  void Remember(const std::shared_ptr<const PackIndex>& index, int64_t pieces_in_set);

  BlobStore& blobs() const { return blobs_; }

 private:
  BlobStore& blobs_;
  const Catalog& catalog_;
  const int64_t cache_bytes_;
  LruCache<std::string, PackIndex> cache_;  // By name.
};

}  // namespace shardkeep::server
