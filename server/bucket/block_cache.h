// Blocks of packs on the local disk, in one file that never outgrows its cap.
//
// The index is in memory and the cache starts empty, so nothing here is synced or recovered. Its
// bytes are trusted no more than any others: readers check their digests.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "common/mutex.h"
#include "server/base/metrics.h"
#include "server/storage/descriptor.h"

namespace shardkeep {

// Thread-safe. The least recently used block makes room for a new one.
class BlockCache {
 public:
  static constexpr int64_t kBlockBytes = 4 * kMiB;

  // A blob, and the number of a block in it.
  using Key = std::pair<std::string, int64_t>;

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
    BlockCache& cache_;
    const int64_t slot_;
  };

  BlockCache(Descriptor file, int64_t capacity_bytes, Metrics& metrics);

  // Null if every block is in use.
  std::shared_ptr<const Block> Allocate();
  void Insert(const Key& key, std::shared_ptr<const Block> block);
  void Forget(const std::string& blob);

  // Reads part of a block of `block_bytes`. If it is not here, one of the callers that want it has
  // `fetch` fill the whole of it, and the others wait for that.
  absl::Status Read(const Key& key, int64_t block_bytes, int64_t offset_bytes, MutableBytes out,
                    absl::FunctionRef<absl::Status(MutableBytes)> fetch);

 private:
  using Recency = std::list<std::pair<Key, std::shared_ptr<const Block>>>;

  // Null makes it the caller's turn to fetch the block, until EndTurn.
  std::shared_ptr<const Block> FindOrTakeTurn(const Key& key);
  void EndTurn(const Key& key);
  std::shared_ptr<const Block> TakeFree();

  const Descriptor file_;
  Metrics& metrics_;
  Mutex free_mu_ ABSL_ACQUIRED_AFTER(mu_);
  std::vector<int64_t> free_ ABSL_GUARDED_BY(free_mu_);
  Mutex mu_;
  CondVar fetched_;
  Recency recency_ ABSL_GUARDED_BY(mu_);  // Most recently used first.
  std::map<Key, Recency::iterator> index_ ABSL_GUARDED_BY(mu_);
  std::set<Key> fetching_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep
