// A bounded cache of shared immutable values.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"

namespace shardkeep {

// Thread-safe. The newest value stays even if it alone is over the capacity.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  std::shared_ptr<const Value> Find(const Key& key) {
    const MutexLock lock(mu_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    items_.splice(items_.begin(), items_, found->second);
    return found->second->value;
  }

  // Returns the value that the cache now holds: an earlier one under this key wins.
  std::shared_ptr<const Value> Insert(const Key& key, std::shared_ptr<const Value> value,
                                      int64_t bytes) {
    std::list<Item> evicted;  // Freed after the lock is released.
    const MutexLock lock(mu_);
    const auto [slot, added] = index_.try_emplace(key);
    if (!added) return slot->second->value;
    slot->second = items_.insert(items_.begin(), {key, std::move(value), bytes + kItemBytes});
    bytes_ += items_.front().bytes;
    while (bytes_ > capacity_bytes_ && items_.size() > 1) {
      bytes_ -= items_.back().bytes;
      index_.erase(items_.back().key);
      evicted.splice(evicted.end(), items_, std::prev(items_.end()));
    }
    return items_.front().value;
  }

 private:
  static constexpr int64_t kItemBytes = 256;

  struct Item {
    Key key;
    std::shared_ptr<const Value> value;
    int64_t bytes;
  };

  const int64_t capacity_bytes_;
  Mutex mu_;
  std::list<Item> items_ ABSL_GUARDED_BY(mu_);  // Most recently used first.
  absl::flat_hash_map<Key, typename std::list<Item>::iterator> index_ ABSL_GUARDED_BY(mu_);
  int64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace shardkeep
