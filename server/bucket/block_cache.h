// Blocks of packs on the local disk, in one file that never outgrows its cap.
//
// The index is in memory and the cache starts empty, so nothing here is synced or recovered. Its
// bytes are trusted no more than any others: readers check their digests.
//
// A fetched block is served from memory at first. So its readers do not wait for the disk, and it
// can be written with direct I/O, which costs far less CPU than filling the page cache.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "common/limits.h"
#include "common/mutex.h"
#include "server/base/metrics.h"
#include "server/base/threads.h"
#include "server/storage/descriptor.h"

namespace shardkeep::server {

// Thread-safe. The least recently used block makes room for a new one.
class BlockCache {
 public:
  static constexpr int64_t kBlockBytes = 4 * kMiB;

  // A blob, and the number of a block in it.
  using Key = std::pair<std::string, int64_t>;
  // Fills the whole of a block.
  using Fetch = std::function<absl::Status(MutableBytes)>;
  // Gives a block's size, which is 0 if the blob has no such block.
  using Measure = std::function<absl::StatusOr<int64_t>()>;

  // A place in the file, which is not given to another while this lives.
  class Block {
   public:
    Block(BlockCache& cache, int64_t slot) : cache_(cache), slot_(slot) {}
    ~Block();
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;

    absl::Status Write(int64_t offset_bytes, Bytes bytes) const;
    absl::Status Read(int64_t offset_bytes, MutableBytes out) const;

   private:
    friend BlockCache;

    std::shared_ptr<std::byte[]> memory() const;
    void SetMemory(std::shared_ptr<std::byte[]> memory) const;

    BlockCache& cache_;
    const int64_t slot_;
    mutable Mutex mu_;
    mutable std::shared_ptr<std::byte[]> memory_ ABSL_GUARDED_BY(mu_);  // A copy, or null.
  };

  BlockCache(Descriptor file, int64_t capacity_bytes, Metrics& metrics);

  // Null if every block is in use.
  std::shared_ptr<const Block> Allocate();
  void Insert(const Key& key, std::shared_ptr<const Block> block);
  void Forget(const std::string& blob);

  // Reads part of a block of `block_bytes`. If it is not here, one of the callers that want it
  // fetches it, and the others wait for that.
  absl::Status Read(const Key& key, int64_t block_bytes, int64_t offset_bytes, MutableBytes out,
                    const Fetch& fetch);
  // Starts to fetch a block on another thread, unless it is here. False if all such threads are
  // busy.
  bool ReadAhead(const Key& key, Measure measure, Fetch fetch);

 private:
  static constexpr int kAheadThreads = 48;

  using Recency = std::list<std::pair<Key, std::shared_ptr<const Block>>>;

  // Null makes it the caller's turn to fetch the block, until EndTurn.
  std::shared_ptr<const Block> FindOrTakeTurn(const Key& key);
  void EndTurn(const Key& key);
  // Ends the caller's turn.
  absl::StatusOr<std::shared_ptr<std::byte[]>> Fill(const Key& key, int64_t block_bytes,
                                                    const Fetch& fetch);
  void WriteOut(const Key& key, const std::shared_ptr<const Block>& block, Bytes pages);
  std::shared_ptr<const Block> TakeFree();

  const Descriptor file_;
  const absl::StatusOr<Descriptor> direct_;  // The same file, where its file system allows.
  std::atomic<int> writes_ = 0;
  Metrics& metrics_;
  Mutex free_mu_ ABSL_ACQUIRED_AFTER(mu_);
  std::vector<int64_t> free_ ABSL_GUARDED_BY(free_mu_);
  Mutex mu_;
  CondVar fetched_;
  Recency recency_ ABSL_GUARDED_BY(mu_);  // Most recently used first.
  std::map<Key, Recency::iterator> index_ ABSL_GUARDED_BY(mu_);
  std::set<Key> fetching_ ABSL_GUARDED_BY(mu_);
  // Those that are written and still in memory, oldest first.
  std::deque<std::weak_ptr<const Block>> in_memory_ ABSL_GUARDED_BY(mu_);
  int reading_ahead_ ABSL_GUARDED_BY(mu_) = 0;
  ThreadPool ahead_{kAheadThreads};  // Last, since its tasks use the rest.
};

}  // namespace shardkeep::server
