// Reads a bucket's objects through the disk cache, and keeps many requests in flight for its
// readers.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "common/lru_cache.h"
#include "server/bucket/block_cache.h"
#include "server/bucket/bucket.h"
#include "server/storage/blob_store.h"

namespace shardkeep::server {

// Calls `use(number, offset within that block, part)` for each block that `bytes` would lie in.
template <typename Span>
absl::Status ForEachBlock(int64_t offset_bytes, Span bytes, const auto& use) {
  constexpr int64_t kBytes = BlockCache::kBlockBytes;
  while (!bytes.empty()) {
    const int64_t within_bytes = offset_bytes % kBytes;
    const Span part = bytes.first(std::min(std::ssize(bytes), kBytes - within_bytes));
    if (absl::Status used = use(offset_bytes / kBytes, within_bytes, part); !used.ok()) return used;
    offset_bytes += std::ssize(part);
    bytes = bytes.subspan(part.size());
  }
  return absl::OkStatus();
}

// Thread-safe. It outlives the files and prefetchers that it makes. The methods are BlobStore's.
class CachedObjects {
 public:
  CachedObjects(Bucket& bucket, Descriptor cache_file, int64_t cache_bytes, Metrics& metrics)
      : bucket_(bucket), cache_(std::move(cache_file), cache_bytes, metrics) {}

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& name);
  absl::StatusOr<std::unique_ptr<ReadableFile>> OpenKnown(const std::string& pack);
  std::unique_ptr<Prefetcher> NewPrefetcher();

  BlockCache& cache() { return cache_; }
  void Forget(const std::string& name);

 private:
  class Object;
  class Window;

  absl::StatusOr<int64_t> SizeOf(const std::string& pack);
  // As BlockCache::ReadAhead.
  bool ReadAhead(const BlockCache::Key& key);

  Bucket& bucket_;
  LruCache<std::string, int64_t> pack_sizes_{16 * kMiB};  // About 2 TiB of packs.
  BlockCache cache_;                                      // Last, since its threads use the rest.
};

}  // namespace shardkeep::server
