// A bounded cache of shared immutable values.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/mutex.h"

namespace shardkeep {

// Thread-safe. The newest value stays even if it alone is over the capacity.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  using Loaded = absl::StatusOr<std::shared_ptr<const Value>>;

  std::shared_ptr<const Value> Find(const Key& key) {
    const MutexLock lock(mu_);
    return Touch(key);
  }

  // If the value is not here, one of the callers that want it runs `load`, and all get its result.
  // A failure is not kept. `bytes` gives the size of a value.
  Loaded FindOrLoad(const Key& key, absl::FunctionRef<Loaded()> load,
                    absl::FunctionRef<int64_t(const Value&)> bytes) {
    std::shared_ptr<std::optional<Loaded>> result;
    {
      const MutexLock lock(mu_);
      if (std::shared_ptr<const Value> value = Touch(key)) return value;
      const auto [flight, is_first] = loading_.try_emplace(key);
      if (is_first) flight->second = std::make_shared<std::optional<Loaded>>();
      result = flight->second;
      while (!is_first && !*result) loaded_.Wait(mu_);
      if (!is_first) return **result;
    }
    Loaded value = load();
    if (value.ok()) value = Insert(key, *value, bytes(**value));
    const MutexLock lock(mu_);
    *result = value;
    loading_.erase(key);
    loaded_.NotifyAll();
    return value;
  }

  // With `only`, does nothing if another value has taken that one's place.
  void Erase(const Key& key, const Value* only = nullptr) {
    const MutexLock lock(mu_);
    const auto found = index_.find(key);
    if (found == index_.end() || (only != nullptr && found->second->value.get() != only)) return;
    bytes_ -= found->second->bytes;
    items_.erase(found->second);
    index_.erase(found);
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

  std::shared_ptr<const Value> Touch(const Key& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    items_.splice(items_.begin(), items_, found->second);
    return found->second->value;
  }

  const int64_t capacity_bytes_;
  Mutex mu_;
  CondVar loaded_;
  absl::flat_hash_map<Key, std::shared_ptr<std::optional<Loaded>>> loading_ ABSL_GUARDED_BY(mu_);
  std::list<Item> items_ ABSL_GUARDED_BY(mu_);  // Most recently used first.
  absl::flat_hash_map<Key, typename std::list<Item>::iterator> index_ ABSL_GUARDED_BY(mu_);
  int64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace shardkeep
