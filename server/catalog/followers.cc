#include "server/catalog/followers.h"

#include "common/limits.h"
#include "common/status.h"
#include "server/catalog/keys.h"

namespace shardkeep::server {

absl::StatusOr<Followers::Subscription> Followers::Subscribe(std::string_view run,
                                                             absl::Time deadline, Waker wake) {
  const MutexLock lock(mu_);
  RETURN_IF_ERROR(CheckLimit("followers", size_ + 1, kMaxFollowers));
  ++size_;
  const auto of_run = runs_.try_emplace(std::string(run)).first;
  const auto follower = of_run->second.insert(of_run->second.end(), {deadline, std::move(wake)});
  return Subscription(nullptr, [this, of_run, follower](void*) {
    const MutexLock leaving(mu_);
    --size_;
    of_run->second.erase(follower);
    if (of_run->second.empty()) runs_.erase(of_run);
  });
}

void Followers::Apply(const RowChanges& changes) {
  const MutexLock lock(mu_);
  for (const auto& [key, row] : changes) {
    if (!row || !key.starts_with(keys::kOrder)) continue;
    const auto of_run = runs_.find(keys::RunOfOrder(key));
    if (of_run == runs_.end()) continue;
    for (const Follower& follower : of_run->second) follower.wake();
  }
}

void Followers::Tick(absl::Time now) {
  const MutexLock lock(mu_);
  for (const auto& [run, followers] : runs_) {
    for (const Follower& follower : followers) {
      if (follower.deadline <= now) follower.wake();
    }
  }
}

int64_t Followers::size() const {
  const MutexLock lock(mu_);
  return size_;
}

}  // namespace shardkeep::server
