// The calls that are waiting for a run's next commit. They hold no thread.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "common/mutex.h"
#include "server/base/threads.h"
#include "server/catalog/rows.h"

namespace shardkeep::server {

// Thread-safe.
class Followers {
 public:
  // Destroying it ends the wakes.
  using Subscription = std::shared_ptr<void>;

  // Runs `wake` after each change to the run's checkpoints, and from `deadline` on. Subscribe
  // first and then look at the catalog, so that no commit falls in between.
  absl::StatusOr<Subscription> Subscribe(std::string_view run, absl::Time deadline, Waker wake);

  // For Ledger::Observe.
  void Apply(const RowChanges& changes);
  // Wakes those whose deadline has come.
  void Tick(absl::Time now);
  int64_t size() const;

 private:
  struct Follower {
    absl::Time deadline;
    Waker wake;
  };

  mutable Mutex mu_;
  std::map<std::string, std::list<Follower>, std::less<>> runs_ ABSL_GUARDED_BY(mu_);
  int64_t size_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace shardkeep::server
