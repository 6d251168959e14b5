// From a checkpoint's name to its manifest.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/lru_cache.h"
#include "server/catalog/catalog.h"
#include "server/catalog/leases.h"
#include "server/catalog/pack_indexes.h"
#include "server/format/manifest.h"

namespace shardkeep::server {

// A manifest whose pieces stay in the store while any copy of this lives.
struct LeasedManifest {
  ManifestId id{};
  std::shared_ptr<const Manifest> manifest;
  std::shared_ptr<const Lease> lease;
};

struct OpenedCheckpoint : LeasedManifest {
  v1::Checkpoint checkpoint;
};

// Thread-safe. A manifest never changes, so it is read once, however many ask at the same
// moment, and then cached.
class ContentIndex {
 public:
  ContentIndex(BlobStore& blobs, const Catalog& catalog, Leases& leases, int64_t cache_bytes);

  // Accepts RUN/latest.
  absl::StatusOr<OpenedCheckpoint> Open(const CheckpointName& name);
  // NOT_FOUND once it is condemned, or if it is another project's.
  absl::StatusOr<LeasedManifest> Open(std::string_view project, ManifestId id);

  // Stores a new manifest durably. It is garbage once the lease ends, unless a commit names it.
  absl::StatusOr<LeasedManifest> Put(std::shared_ptr<const Manifest> manifest,
                                     const std::string& encoded_layout);

  // From the blob itself, never the cache. DATA_LOSS if it is damaged or gone.
  absl::StatusOr<std::shared_ptr<const Manifest>> ReadManifest(std::string_view project,
                                                               ManifestId id);

  PackIndexes& packs() { return packs_; }
  BlobStore& blobs() const { return blobs_; }

 private:
  absl::StatusOr<Manifest> Decode(std::string_view project, v1::Manifest& record);

  BlobStore& blobs_;
  const Catalog& catalog_;
  Leases& leases_;
  LruCache<std::string, Layout> layouts_;  // By the SHA-256 of their encoding.
  LruCache<ManifestId, Manifest> manifests_;
  PackIndexes packs_;
};

}  // namespace shardkeep::server
