#include "server/bucket/block_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/status.h"

namespace shardkeep {

BlockCache::Block::~Block() {
  const MutexLock lock(cache_.free_mu_);
  cache_.free_.push_back(slot_);
}

absl::Status BlockCache::Block::Write(int64_t offset_bytes, Bytes bytes) const {
  const Descriptor& file = cache_.file_;
  errno = ENOSPC;  // Which is what a short write means.
  const ssize_t written =
      pwrite(file.get(), bytes.data(), bytes.size(), slot_ * kBlockBytes + offset_bytes);
  return written == std::ssize(bytes) ? absl::OkStatus() : ErrnoError("write", file.path());
}

absl::Status BlockCache::Block::Read(int64_t offset_bytes, MutableBytes out) const {
  return cache_.file_.ReadAt(slot_ * kBlockBytes + offset_bytes, out);
}

BlockCache::BlockCache(Descriptor file, int64_t capacity_bytes, Metrics& metrics)
    : file_(std::move(file)), metrics_(metrics) {
  for (int64_t slot = capacity_bytes / kBlockBytes; slot-- > 0;) free_.push_back(slot);
}

std::shared_ptr<const BlockCache::Block> BlockCache::TakeFree() {
  const MutexLock lock(free_mu_);
  // If the disk has no room for a slot that was never used, one that was must be evicted.
  if (free_.empty() || (fallocate(file_.get(), 0, free_.back() * kBlockBytes, kBlockBytes) != 0 &&
                        errno != EOPNOTSUPP)) {
    return nullptr;
  }
  auto block = std::make_shared<const Block>(*this, free_.back());
  free_.pop_back();
  return block;
}

std::shared_ptr<const BlockCache::Block> BlockCache::Allocate() {
  const MutexLock lock(mu_);
  for (;; recency_.pop_back()) {
    std::shared_ptr<const Block> block = TakeFree();
    if (block || recency_.empty()) return block;
    index_.erase(recency_.back().first);
  }
}

void BlockCache::Insert(const Key& key, std::shared_ptr<const Block> block) {
  const MutexLock lock(mu_);
  const auto [place, is_new] = index_.try_emplace(key);
  if (is_new) place->second = recency_.emplace(recency_.begin(), key, std::move(block));
}

void BlockCache::Forget(const std::string& blob) {
  const MutexLock lock(mu_);
  for (auto it = index_.lower_bound({blob, 0}); it != index_.end() && it->first.first == blob;) {
    recency_.erase(it->second);
    it = index_.erase(it);
  }
}

std::shared_ptr<const BlockCache::Block> BlockCache::FindOrTakeTurn(const Key& key) {
  const MutexLock lock(mu_);
  while (fetching_.contains(key)) fetched_.Wait(mu_);
  const auto found = index_.find(key);
  if (found == index_.end()) {
    fetching_.insert(key);
    return nullptr;
  }
  recency_.splice(recency_.begin(), recency_, found->second);
  return found->second->second;
}

void BlockCache::EndTurn(const Key& key) {
  const MutexLock lock(mu_);
  fetching_.erase(key);
  fetched_.NotifyAll();
}

absl::Status BlockCache::Read(const Key& key, int64_t block_bytes, int64_t offset_bytes,
                              MutableBytes out,
                              absl::FunctionRef<absl::Status(MutableBytes)> fetch) {
  if (const std::shared_ptr<const Block> block = FindOrTakeTurn(key)) {
    ++metrics_.disk_cache_hits;
    return block->Read(offset_bytes, out);
  }
  ++metrics_.disk_cache_misses;
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(block_bytes);
  const MutableBytes whole(buffer.get(), block_bytes);
  absl::Status fetched = fetch(whole);
  if (fetched.ok()) {
    CopyBytes(whole.subspan(offset_bytes, out.size()), out.data());
    // A full or failing disk only costs the next reader a fetch.
    std::shared_ptr<const Block> block = Allocate();
    if (block && block->Write(0, whole).ok()) Insert(key, std::move(block));
  }
  EndTurn(key);
  return fetched;
}

}  // namespace shardkeep
