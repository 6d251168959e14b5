#include "server/bucket/block_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/status.h"
#include "server/storage/file_system.h"

namespace shardkeep::server {
namespace {

// Enough for a client's streams, and what is read ahead for them.
constexpr size_t kBlocksInMemory = 20;
// With more at once the disk is behind the bucket, and the page cache takes up the difference.
constexpr int kDirectWrites = 8;

}  // namespace

BlockCache::Block::~Block() {
  const MutexLock lock(cache_.free_mu_);
  cache_.free_.push_back(slot_);
}

absl::Status BlockCache::Block::Write(int64_t offset_bytes, Bytes bytes) const {
  return cache_.file_.WriteAt(slot_ * kBlockBytes + offset_bytes, bytes);
}

absl::Status BlockCache::Block::Read(int64_t offset_bytes, MutableBytes out) const {
  const std::shared_ptr<std::byte[]> copy = memory();
  if (!copy) return cache_.file_.ReadAt(slot_ * kBlockBytes + offset_bytes, out);
  CopyBytes({copy.get() + offset_bytes, out.size()}, out.data());
  return absl::OkStatus();
}

std::shared_ptr<std::byte[]> BlockCache::Block::memory() const {
  const MutexLock lock(mu_);
  return memory_;
}

void BlockCache::Block::SetMemory(std::shared_ptr<std::byte[]> memory) const {
  const MutexLock lock(mu_);
  memory_ = std::move(memory);
}

BlockCache::BlockCache(Descriptor file, int64_t capacity_bytes, Metrics& metrics)
    : file_(std::move(file)),
      direct_(Descriptor::Open(file_.path(), O_WRONLY | O_DIRECT)),
      metrics_(metrics) {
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
                              MutableBytes out, const Fetch& fetch) {
  if (const std::shared_ptr<const Block> block = FindOrTakeTurn(key)) {
    ++metrics_.disk_cache_hits;
    return block->Read(offset_bytes, out);
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<std::byte[]> memory, Fill(key, block_bytes, fetch));
  CopyBytes({memory.get() + offset_bytes, out.size()}, out.data());
  return absl::OkStatus();
}

bool BlockCache::ReadAhead(const Key& key, Measure measure, Fetch fetch) {
  const MutexLock lock(mu_);
  if (const auto found = index_.find(key); found != index_.end()) {
    recency_.splice(recency_.begin(), recency_, found->second);
    return true;
  }
  if (fetching_.contains(key)) return true;
  if (reading_ahead_ == kAheadThreads) return false;
  fetching_.insert(key);
  ++reading_ahead_;
  ahead_.Run([this, key, measure = std::move(measure), fetch = std::move(fetch)] {
    // After a failure, whoever wants the block will try again.
    const int64_t block_bytes = measure().value_or(0);
    block_bytes > 0 ? Fill(key, block_bytes, fetch).IgnoreError() : EndTurn(key);
    const MutexLock done(mu_);
    --reading_ahead_;
  });
  return true;
}

absl::StatusOr<std::shared_ptr<std::byte[]>> BlockCache::Fill(const Key& key, int64_t block_bytes,
                                                              const Fetch& fetch) {
  ++metrics_.disk_cache_misses;
  std::shared_ptr<std::byte[]> memory = AllocateHugePages(kBlockBytes);
  const MutableBytes pages(memory.get(), WholePages(block_bytes));
  std::ranges::fill(pages.subspan(block_bytes), std::byte{});
  const absl::Status fetched = fetch(pages.first(block_bytes));
  // A full or failing disk only costs the next reader a fetch.
  const std::shared_ptr<const Block> block = fetched.ok() ? Allocate() : nullptr;
  if (block) {
    block->SetMemory(memory);
    Insert(key, block);
  }
  EndTurn(key);
  RETURN_IF_ERROR(fetched);
  if (block) WriteOut(key, block, pages);
  return memory;
}

void BlockCache::WriteOut(const Key& key, const std::shared_ptr<const Block>& block, Bytes pages) {
  const bool direct = ++writes_ <= kDirectWrites && direct_.ok();
  const bool written = (direct ? *direct_ : file_).WriteAt(block->slot_ * kBlockBytes, pages).ok();
  --writes_;
  const MutexLock lock(mu_);
  if (written) {
    in_memory_.push_back(block);
    if (in_memory_.size() <= kBlocksInMemory) return;
    if (const auto oldest = in_memory_.front().lock()) oldest->SetMemory(nullptr);
    in_memory_.pop_front();
  } else if (const auto found = index_.find(key); found != index_.end()) {
    recency_.erase(found->second);
    index_.erase(found);
  }
}

}  // namespace shardkeep::server
