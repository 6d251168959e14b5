#include "server/save/open_save.h"

#include <algorithm>

#include "common/digest.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "shardkeep/v1/admin.pb.h"
#include "transport/heartbeat.h"

namespace shardkeep::server {
namespace {

// The first, one for replicas that differ, and a few for pieces found damaged.
constexpr int kMaxRounds = 5;
constexpr int kMaxRanksShown = 65'536;

// What two ranks disagree on, or nothing.
std::string Disagreement(const SaveTerms& a, const SaveTerms& b) {
  const auto step = [](const SaveTerms& terms) {
    return terms.step ? std::to_string(*terms.step) : "none";
  };
  const auto base = [](const SaveTerms& terms) { return terms.base ? terms.base->full() : "none"; };
  if (a.world_size != b.world_size) {
    return fmt::format("the world size ({} and {})", a.world_size, b.world_size);
  }
  if (!a.has_options || !b.has_options) return "";
  if (a.step != b.step) return fmt::format("the step ({} and {})", step(a), step(b));
  if (base(a) != base(b)) return fmt::format("the base ({} and {})", base(a), base(b));
  return a.overwrite == b.overwrite ? "" : "whether to overwrite";
}

}  // namespace

OpenSave::OpenSave(SaveTerms terms, const absl::StatusOr<uint64_t>& to_replace,
                   const SaveSteps& steps, ThreadPool& committers, Attempts& attempts,
                   Leases& leases, const Clock& clock)
    : terms_(std::move(terms)),
      steps_(steps),
      committers_(committers),
      attempts_(attempts),
      clock_(clock),
      opened_at_(clock.Steady()),
      lease_(std::in_place, leases, StemOf(terms_.id)),
      phase_began_(opened_at_),
      progressed_at_(opened_at_),
      heartbeat_at_(opened_at_) {
  if (!terms_.has_options) return;
  const MutexLock lock(mu_);
  seen_version_ = to_replace.value_or(0);
  if (!to_replace.ok()) Finish(to_replace.status());
}

bool OpenSave::Join(const Seat& seat, const SaveTerms& terms) {
  const MutexLock lock(mu_);
  DropRetired();
  if (IsLeftOver(seat, terms)) {
    Fail(absl::AbortedError("a later save took its place"));
    return false;
  }
  timeout_ = std::min(timeout_, seat.timeout);
  if (const std::string what = Disagreement(terms_, terms); !what.empty() && !ranks_.empty()) {
    const int other = ranks_.begin()->first;
    Fail(Error({Reason::kRanksDisagree, {}, {other, seat.rank}}, "ranks {} and {} disagree on {}",
               other, seat.rank, what));
  }
  const auto [found, is_new] = ranks_.try_emplace(seat.rank);
  Rank& rank = found->second;
  if (is_new && phase_ == Phase::kJoining) progressed_at_ = clock_.Steady();
  if (!is_new && rank.request_id != seat.request_id) {
    Fail(Error({Reason::kRanksDisagree, {}, {seat.rank}}, "rank {} joined twice", seat.rank));
    return true;
  }
  if (rank.seat != nullptr) rank.seat->wake();
  DropPlan(rank);
  rank.seat = &seat;
  rank.request_id = seat.request_id;
  rank.process = seat.process;
  rank.last_attempt = seat.last_attempt;
  rank.notes = seat.notes;
  rank.task_given = false;
  return true;
}

bool OpenSave::IsLeftOver(const Seat& seat, const SaveTerms& terms) const {
  const auto known = ranks_.find(seat.rank);
  if (known != ranks_.end() && known->second.request_id == seat.request_id) return false;
  if (superseded_) return true;
  if (ranks_.empty()) return false;
  const bool conflicts = known != ranks_.end() || !Disagreement(terms_, terms).empty();
  // A failure is for the ranks that come late too, but not for a process that started after it.
  if (phase_ == Phase::kDone) {
    return known != ranks_.end() || outcome_.ok() || seat.process->started() > phase_began_;
  }
  if (phase_ == Phase::kCommitting) return true;
  return conflicts && std::ranges::none_of(ranks_, [](const auto& it) { return it.second.seat; });
}

bool OpenSave::IdentifyAttempt() {
  std::string incarnations;
  for (const auto& [number, rank] : ranks_) incarnations += BigEndian(rank.process->incarnation());
  attempt_ = FromBigEndian(Sha256(incarnations).substr(0, 8));
  bool is_one = true;
  for (const auto& [number, rank] : ranks_) {
    if (rank.last_attempt == 0 || rank.last_attempt == attempt_) continue;
    attempts_.Retire(*rank.process);
    is_one = false;
  }
  return is_one;
}

void OpenSave::DropRetired() {
  if (std::exchange(restarts_seen_, attempts_.restarts()) == restarts_seen_) return;
  const auto is_retired = [](const auto& it) { return it.second.process->retired(); };
  if (std::ranges::none_of(ranks_, is_retired)) return;
  // Ranks of the new attempt may have come before the one that gave the restart away.
  if (phase_ == Phase::kJoining && !std::ranges::all_of(ranks_, is_retired)) {
    for (auto& [number, rank] : ranks_) {
      if (!rank.process->retired()) continue;
      if (rank.seat != nullptr) rank.seat->wake();
      DropPlan(rank);
    }
    std::erase_if(ranks_, is_retired);
  } else {
    superseded_ = true;
    Fail(JobRestarted(terms_.job));
  }
}

// A rank that has gone must not count towards a save that another attempt could complete.
void OpenSave::DropPlan(Rank& rank) {
  if (phase_ == Phase::kJoining && std::exchange(rank.plan, nullptr)) --ready_;
}

OpenSave::Rank* OpenSave::Find(const Seat& seat) {
  const auto found = ranks_.find(seat.rank);
  return found != ranks_.end() && found->second.seat == &seat ? &found->second : nullptr;
}

void OpenSave::Leave(const Seat& seat) {
  const MutexLock lock(mu_);
  if (Rank* rank = Find(seat)) {
    rank->seat = nullptr;
    rank->left_at = clock_.Steady();
    DropPlan(*rank);
  }
}

OpenSave::News OpenSave::Poll(const Seat& seat) {
  const MutexLock lock(mu_);
  Rank* rank = Find(seat);
  if (phase_ == Phase::kDone && !outcome_.ok()) return outcome_.status();
  if (rank == nullptr) {
    if (seat.process->retired()) return Annotate(JobRestarted(terms_.job), terms_.name.full());
    return absl::UnavailableError("a newer stream of this rank took over");
  }
  if (phase_ == Phase::kDone) return *outcome_;
  if (rank->task && !std::exchange(rank->task_given, true))
    return Task{plan_, seat.rank, rank->task};
  if (std::exchange(rank->heartbeat_due, false)) return Heartbeat();
  return Nothing();
}

void OpenSave::SubmitPlan(const Seat& seat, std::shared_ptr<const KnownPlan> plan) {
  std::vector<std::shared_ptr<const KnownPlan>> locals;
  {
    const MutexLock lock(mu_);
    DropRetired();
    Rank* rank = Find(seat);
    if (rank == nullptr || phase_ == Phase::kDone) return;
    if (rank->plan) {
      if (rank->plan->fingerprint == plan->fingerprint) return;
      Fail(InvalidArgument("rank {} came back with another plan", seat.rank));
      return;
    }
    rank->plan = std::move(plan);
    if (++ready_ < terms_.world_size) return;
    if (!IdentifyAttempt()) return DropRetired();
    Enter(Phase::kPlanning);
    for (const auto& [number, each] : ranks_) locals.push_back(each.plan);
  }
  const absl::StatusOr<std::shared_ptr<const SavePlan>> planned = steps_.Plan(terms_, locals);

  const MutexLock lock(mu_);
  if (!planned.ok()) Fail(planned.status());
  if (phase_ == Phase::kDone) return;
  plan_ = *planned;
  std::map<int, std::shared_ptr<const RankPlan>> tasks;
  for (int rank = 0; rank < terms_.world_size; ++rank) {
    tasks[rank] = {plan_->global, &plan_->global->ranks[rank]};
  }
  Assign(tasks);
}

void OpenSave::Assign(const std::map<int, std::shared_ptr<const RankPlan>>& tasks) {
  Enter(Phase::kWriting);
  if (++rounds_ > kMaxRounds) {
    Fail(absl::AbortedError("its state kept changing, or its pieces kept being lost"));
    return;
  }
  ready_ = terms_.world_size - static_cast<int>(tasks.size());
  for (const auto& [number, task] : tasks) {
    Rank& rank = ranks_.at(number);
    rank.task = task;
    rank.task_given = false;
    rank.report = nullptr;
    if (rank.seat != nullptr) rank.seat->wake();
  }
}

void OpenSave::SubmitReport(const Seat& seat, RankReport report) {
  const MutexLock lock(mu_);
  DropRetired();
  Rank* rank = Find(seat);
  if (rank == nullptr || phase_ != Phase::kWriting || rank->task != report.shards) return;
  rank->task = nullptr;
  rank->report = std::make_shared<const RankReport>(std::move(report));
  progressed_at_ = clock_.Steady();
  if (++ready_ < terms_.world_size) return;
  Enter(Phase::kCommitting);
  SaveHarvest harvest{plan_, seen_version_};
  for (const auto& [number, each] : ranks_) {
    harvest.reports.push_back(each.report);
    harvest.request_ids.push_back(each.request_id);
    harvest.notes.FillFrom(each.notes);
  }
  committers_.Run([self = shared_from_this(), harvest = std::move(harvest)]() mutable {
    self->Conclude(std::move(harvest));
  });
}

void OpenSave::Conclude(SaveHarvest harvest) {
  absl::StatusOr<SaveSteps::Conclusion> conclusion = steps_.Conclude(terms_, harvest);
  harvest = {};  // Its lease on the base ends before any rank hears of the commit.

  const MutexLock lock(mu_);
  if (!conclusion.ok()) {
    Finish(Annotate(conclusion.status(), terms_.name.full()));
  } else if (conclusion->more_work.empty()) {
    Finish(std::move(conclusion->outcome));
  } else if (!given_up_.ok()) {
    Finish(Annotate(given_up_, terms_.name.full()));
  } else {
    Assign(conclusion->more_work);
  }
}

void OpenSave::Progress(const Seat& seat, std::optional<int64_t> done_bytes) {
  const MutexLock lock(mu_);
  if (Rank* rank = Find(seat)) {
    rank->done_bytes = done_bytes.value_or(rank->done_bytes);
    progressed_at_ = clock_.Steady();
  }
}

void OpenSave::NoteHoldUp(const Seat& seat, std::string what) {
  const MutexLock lock(mu_);
  if (Find(seat) == nullptr) return;
  hold_up_ = std::move(what);
  hold_up_at_ = clock_.Steady();
}

void OpenSave::GiveUp(const Seat& seat, const absl::Status& why) {
  const MutexLock lock(mu_);
  if (Find(seat) != nullptr && !Fail(why)) given_up_.Update(why);
}

bool OpenSave::Abort(const absl::Status& why) {
  const MutexLock lock(mu_);
  return Fail(why);
}

bool OpenSave::Fail(const absl::Status& why) {
  if (phase_ >= Phase::kCommitting) return false;
  Finish(Annotate(why, terms_.name.full()));
  return true;
}

void OpenSave::Enter(Phase phase) {
  const absl::Time now = clock_.Steady();
  Metrics& metrics = steps_.metrics;
  const std::array histograms = {&metrics.save_join, &metrics.save_plan, &metrics.save_write,
                                 &metrics.save_commit};
  histograms.at(static_cast<int>(phase_) - 1)->Observe(now - phase_began_);
  phase_ = phase;
  phase_began_ = progressed_at_ = now;
}

void OpenSave::Finish(absl::StatusOr<SaveOutcome> outcome) {
  Enter(Phase::kDone);
  outcome_ = std::move(outcome);
  // Ranks will come back after UNAVAILABLE, with the packs that they have written.
  if (absl::IsUnavailable(outcome_.status())) {
    lease_->Linger();
    superseded_ = true;
    for (auto& [number, rank] : ranks_) rank.request_id = 0;
  }
  lease_.reset();
  plan_ = nullptr;
  for (auto& [number, rank] : ranks_) {
    rank.plan = nullptr;
    rank.task = nullptr;
    rank.report = nullptr;
    if (rank.seat != nullptr) rank.seat->wake();
  }
  if (outcome_.ok()) {
    ++steps_.metrics.saves_committed;
    Log(Level::kInfo, "committed",
        {{"checkpoint", terms_.name.full()},
         {"ranks", terms_.world_size},
         {"logical_bytes", outcome_->checkpoint.logical_bytes()},
         {"stored_bytes", outcome_->checkpoint.stored_bytes()},
         {"ms", absl::ToInt64Milliseconds(phase_began_ - opened_at_)}});
  } else {
    ++steps_.metrics.saves_failed;
    Log(Level::kWarning, "save failed", {{"job", terms_.job}, {"error", outcome_.status()}});
  }
}

std::vector<int> OpenSave::WaitingFor() const {
  std::vector<int> awaited;
  for (int number = 0; number < terms_.world_size; ++number) {
    const auto rank = ranks_.find(number);
    if (rank == ranks_.end() || !rank->second.plan || rank->second.task) awaited.push_back(number);
  }
  return awaited;
}

// The storage that a server has been waiting for, if any has.
std::string OpenSave::HoldUp(absl::Time now) const {
  if (now - hold_up_at_ < timeout_ / 2) return hold_up_;
  return steps_.contents.blobs().waits().LongerThan(timeout_ / 2);
}

// Ranks may queue for the server's disk, so a connected one is late only if nobody is progressing.
absl::Status OpenSave::Overdue(absl::Time now) const {
  const std::string timeout = absl::FormatDuration(timeout_);
  if (phase_ == Phase::kJoining && now - progressed_at_ > timeout_) {
    const std::vector<int> missing = WaitingFor();
    std::vector<int> left;
    for (const auto& [number, rank] : ranks_) {
      if (rank.seat == nullptr) left.push_back(number);
    }
    return Error({Reason::kRanksMissing, {}, missing}, "{} of {} did not join within {}{}",
                 DescribeRanks(missing), terms_.world_size, timeout,
                 left.empty() ? "" : fmt::format(" ({} came and went away)", DescribeRanks(left)));
  }
  if (phase_ != Phase::kWriting) return absl::OkStatus();
  std::vector<int> gone;
  for (const auto& [number, rank] : ranks_) {
    if (rank.task && rank.seat == nullptr && now - rank.left_at > timeout_) gone.push_back(number);
  }
  if (!gone.empty()) {
    return Error({Reason::kRanksStalled, {}, gone}, "{} went away and did not come back within {}",
                 DescribeRanks(gone), timeout);
  }
  if (now - progressed_at_ <= timeout_) return absl::OkStatus();
  if (const std::string storage = HoldUp(now); !storage.empty()) {
    return Error(absl::StatusCode::kDeadlineExceeded,
                 "no progress for {}: the server is waiting for {}", timeout, storage);
  }
  const std::vector<int> stalled = WaitingFor();
  return Error({Reason::kRanksStalled, {}, stalled}, "{} made no progress for {}",
               DescribeRanks(stalled), timeout);
}

bool OpenSave::Tick() {
  const MutexLock lock(mu_);
  const absl::Time now = clock_.Steady();
  DropRetired();
  if (phase_ == Phase::kDone) {
    return !outcome_.ok() && !superseded_ && terms_.world_size > 1 && now - phase_began_ < timeout_;
  }
  if (const absl::Status overdue = Overdue(now); !overdue.ok()) Fail(overdue);
  // If our own disk hangs, the heartbeats stop, and so the ranks' own deadlines pass.
  if (now - heartbeat_at_ > HeartbeatInterval(timeout_) && now - progressed_at_ <= timeout_) {
    heartbeat_at_ = now;
    for (auto& [number, rank] : ranks_) {
      rank.heartbeat_due = true;
      if (rank.seat != nullptr) rank.seat->wake();
    }
  }
  return true;
}

bool OpenSave::IsOpen() const {
  const MutexLock lock(mu_);
  return phase_ != Phase::kDone;
}

bool OpenSave::IsCommitting() const {
  const MutexLock lock(mu_);
  return phase_ == Phase::kCommitting;
}

bool OpenSave::IsUnderWay() const {
  const MutexLock lock(mu_);
  return phase_ != Phase::kJoining &&
         std::ranges::any_of(ranks_, [](const auto& it) { return it.second.seat; });
}

void OpenSave::Describe(v1::Operation* out) const {
  const MutexLock lock(mu_);
  const absl::Time now = clock_.Steady();
  out->set_id(Number(terms_.id));
  out->set_name(terms_.name.full());
  out->set_job(terms_.job);
  out->set_phase(static_cast<v1::Phase>(std::min(phase_, Phase::kCommitting)));
  out->set_world_size(terms_.world_size);
  out->set_age_ms(absl::ToInt64Milliseconds(now - opened_at_));
  out->set_idle_ms(absl::ToInt64Milliseconds(now - progressed_at_));
  for (const auto& [number, rank] : ranks_) {
    if (out->ranks_size() == kMaxRanksShown) break;
    const int64_t total_bytes = plan_ ? plan_->global->ranks[number].tensor_bytes : 0;
    v1::RankProgress& progress = *out->add_ranks();
    progress.set_rank(number);
    progress.set_done_bytes(rank.report ? total_bytes : std::min(rank.done_bytes, total_bytes));
    progress.set_total_bytes(total_bytes);
    progress.set_connected(rank.seat != nullptr);
  }
  for (const int number : WaitingFor()) {
    if (out->waiting_for_size() < kMaxRanksShown) out->add_waiting_for(number);
  }
}

}  // namespace shardkeep::server
