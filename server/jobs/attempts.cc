#include "server/jobs/attempts.h"

#include <algorithm>

#include "common/digest.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep::server {
namespace {

constexpr size_t kProcessesPerRank = 8;
constexpr absl::Duration kGroupLife = absl::Hours(48);
constexpr absl::Duration kOldestProcess = absl::Hours(24 * 3650);

std::string Field(std::string_view text) { return BigEndian(text.size()).append(text); }

}  // namespace

absl::Status JobRestarted(std::string_view job) {
  return Error({Reason::kJobRestarted},
               "job {} has restarted, or another job uses its id, and this process is from the "
               "earlier attempt",
               Quote(job));
}

uint64_t CallId(std::string_view kind, std::string_view name, const v1::Member& member,
                uint64_t request_id) {
  const std::string identity = Field(kind) + Field(name) + Field(member.job()) +
                               Field(member.group()) + BigEndian(member.call()) +
                               BigEndian(member.world_size() == 1 ? request_id : 0);
  return FromBigEndian(Sha256(identity).substr(0, 8));
}

absl::StatusOr<std::unique_ptr<Attempts::Presence>> Attempts::Enter(std::string_view project,
                                                                    const v1::Member& member) {
  const absl::Time now = clock_.Steady();
  auto process = std::make_shared<Process>();
  process->incarnation_ = member.incarnation();
  process->started_ =
      now - std::min(absl::Milliseconds(member.age_ms() & INT64_MAX), kOldestProcess);

  const MutexLock lock(mu_);
  // A rank alone has nobody to be mixed with.
  if (member.world_size() > 1) {
    Group& group = groups_[Field(project) + Field(member.job()) + member.group()];
    group.used = now;
    std::vector<std::shared_ptr<Process>>& history = group.ranks[member.rank()];
    const auto known = std::ranges::find(history, member.incarnation(), &Process::incarnation_);
    if (known != history.end()) {
      process = *known;
    } else {
      if (history.empty()) process->retired_ = process->started_ < group.retired_before;
      if (!history.empty() && !history.back()->retired())
        RetireAttempt(group, *history.back(), now);
      if (history.size() == kProcessesPerRank) history.erase(history.begin());
      history.push_back(process);
    }
  }
  if (process->retired()) return JobRestarted(member.job());
  ++process->calls_;
  process->entered_ = now;
  return std::make_unique<Presence>(*this, std::move(process));
}

void Attempts::RetireAttempt(Group& group, const Process& replaced, absl::Time now) {
  // A dead host's connection can stay open for a while. So for ranks that we have yet to see, where
  // a mistake would turn the new attempt away, only the start of its last call counts.
  group.retired_before = std::max(group.retired_before, replaced.entered_);
  const absl::Time last_alive = replaced.calls_ > 0 ? now : replaced.left_;
  for (auto& [rank, history] : group.ranks) {
    if (!history.empty() && history.back()->started_ <= last_alive) history.back()->retired_ = true;
  }
  ++restarts_;
}

void Attempts::Leave(Process& process) {
  const MutexLock lock(mu_);
  --process.calls_;
  process.left_ = clock_.Steady();
}

void Attempts::Expire() {
  const MutexLock lock(mu_);
  std::erase_if(groups_, [oldest = clock_.Steady() - kGroupLife](const auto& group) {
    return group.second.used < oldest;
  });
}

}  // namespace shardkeep::server
