// From a checkpoint's name to its manifest, and from a piece to its bytes.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/base/lru_cache.h"
#include "server/catalog/catalog.h"
#include "server/catalog/leases.h"
#include "server/format/manifest.h"
#include "server/storage/pack.h"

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

// Thread-safe. Manifests and packs never change, so each is read once, however many ask at the
// same moment, and then cached.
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
  absl::StatusOr<std::shared_ptr<const Manifest>> ReadManifest(ManifestId id);

  // The pack that now holds an origin's live pieces. DATA_LOSS if it is damaged or gone.
  absl::StatusOr<std::shared_ptr<const PackIndex>> PackFor(std::string_view project, PackId origin);
  // Offers an index that the caller has read anyway.
  void Remember(const std::shared_ptr<const PackIndex>& index);

  BlobStore& blobs() const { return blobs_; }

 private:
  BlobStore& blobs_;
  const Catalog& catalog_;
  Leases& leases_;
  LruCache<std::string, Layout> layouts_;  // By the SHA-256 of their encoding.
  LruCache<ManifestId, Manifest> manifests_;
  LruCache<std::string, PackIndex> packs_;  // By name.
};

// Finds many of a leased manifest's pieces, with at most one lookup for each origin. Compaction
// makes its answers stale, so do not keep it long. Use it from one thread.
class PieceFinder {
 public:
  struct Location {
    const PackIndex* pack;
    const PackedPiece* piece;
  };

  PieceFinder(ContentIndex& contents, std::string_view project)
      : contents_(contents), project_(project) {}

  // DATA_LOSS if its pack is damaged or gone, or does not hold it.
  absl::StatusOr<Location> Find(const Piece& piece);

  // Finds and reads a piece, even if it is moving. It is in `scratch`, which has kPieceBytes.
  absl::StatusOr<Bytes> Read(const Piece& piece, MutableBytes scratch);

 private:
  absl::StatusOr<std::shared_ptr<const PackIndex>> PackFor(PieceId id);

  ContentIndex& contents_;
  const std::string project_;
  absl::flat_hash_map<PackId, absl::StatusOr<std::shared_ptr<const PackIndex>>> packs_;
  std::vector<std::shared_ptr<const PackIndex>> merged_;  // Those of them that were found last.
};

}  // namespace shardkeep::server
