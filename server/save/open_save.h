// One save, from its first rank's arrival to its outcome.
//
//   joining -> planning -> writing <-> committing -> done
//
// It has no thread. The rank whose plan is the last one plans, the commit goes to threads that may
// wait for the log, and ranks are woken when there is something for them. A save can fail in any
// phase but committing: once the log record may exist, only the commit itself can say how it went.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "server/base/threads.h"
#include "server/jobs/attempts.h"
#include "server/save/save_steps.h"

namespace shardkeep::v1 {
class Operation;
}  // namespace shardkeep::v1

namespace shardkeep::server {

// One rank's stream. A retry is a new seat with the same request id.
struct Seat {
  int rank = 0;
  uint64_t request_id = 0;
  std::shared_ptr<const Process> process;
  uint64_t last_attempt = 0;  // As in JoinSave.
  SaveNotes notes;
  bool sends_deltas = false;
  absl::Duration timeout;
  Waker wake;
};

// Thread-safe. Calls with a seat that has been replaced do nothing.
class OpenSave : public std::enable_shared_from_this<OpenSave> {
 public:
  struct Nothing {};
  struct Heartbeat {};
  using News = std::variant<Nothing, Heartbeat, Task, SaveOutcome, absl::Status>;

  // `to_replace` is Checkpoints::VersionToReplace's answer.
  OpenSave(SaveTerms terms, const absl::StatusOr<uint64_t>& to_replace, const SaveSteps& steps,
           ThreadPool& committers, Attempts& attempts, Leases& leases, const Clock& clock);

  // Set before any rank has a task.
  uint64_t attempt() const { return attempt_; }
  const SaveTerms& terms() const { return terms_; }

  // False if this is what is left of an earlier save with the same id, which a new one should
  // replace. Otherwise the seat must outlive its Leave, and any refusal comes as news.
  bool Join(const Seat& seat, const SaveTerms& terms);
  void Leave(const Seat& seat);

  // Each task is given once to each seat.
  News Poll(const Seat& seat);

  void SubmitPlan(const Seat& seat, std::shared_ptr<const KnownPlan> plan);
  void SubmitReport(const Seat& seat, RankReport report);
  // `done_bytes` is for operators to see.
  void Progress(const Seat& seat, std::optional<int64_t> done_bytes);
  // The rank's data server is waiting for `what`, so the rank is not the one to blame.
  void NoteHoldUp(const Seat& seat, std::string what);
  // During the commit, this takes effect only if that does not end the save.
  void GiveUp(const Seat& seat, const absl::Status& why);

  // False if it is too late.
  bool Abort(const absl::Status& why);

  // Enforces deadlines and sends heartbeats. Returns false once the save can be forgotten.
  bool Tick();

  bool IsOpen() const;
  bool IsCommitting() const;
  // Past joining and with a rank connected, which has work to lose or an outcome to hear.
  bool IsUnderWay() const;
  void Describe(v1::Operation* out) const;

 private:
  enum class Phase { kJoining = 1, kPlanning, kWriting, kCommitting, kDone };

  struct Rank {
    const Seat* seat = nullptr;  // Null while disconnected.
    uint64_t request_id = 0;
    std::shared_ptr<const Process> process;
    uint64_t last_attempt = 0;  // As in JoinSave.
    SaveNotes notes;
    absl::Time left_at;
    bool heartbeat_due = false;
    std::shared_ptr<const KnownPlan> plan;
    std::shared_ptr<const RankPlan> task;
    bool task_given = false;
    int64_t done_bytes = 0;
    std::shared_ptr<const RankReport> report;
  };

  Rank* Find(const Seat& seat) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool IsLeftOver(const Seat& seat, const SaveTerms& terms) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Returns whether the ranks, which have all joined, are of one attempt.
  bool IdentifyAttempt() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void DropRetired() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void DropPlan(Rank& rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Assign(const std::map<int, std::shared_ptr<const RankPlan>>& tasks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Conclude(SaveHarvest harvest);
  void Enter(Phase phase) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Finish(absl::StatusOr<SaveOutcome> outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool Fail(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::vector<int> WaitingFor() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::string HoldUp(absl::Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Overdue(absl::Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const SaveTerms terms_;
  const SaveSteps& steps_;
  ThreadPool& committers_;
  Attempts& attempts_;
  const Clock& clock_;
  const absl::Time opened_at_;
  std::atomic<uint64_t> attempt_ = 0;

  mutable Mutex mu_;
  std::optional<Lease> lease_ ABSL_GUARDED_BY(mu_);  // On the save's packs.
  uint64_t seen_version_ ABSL_GUARDED_BY(mu_) = 0;
  Phase phase_ ABSL_GUARDED_BY(mu_) = Phase::kJoining;
  std::map<int, Rank> ranks_ ABSL_GUARDED_BY(mu_);
  int ready_ ABSL_GUARDED_BY(mu_) = 0;  // Ranks that have what this phase needs.
  int rounds_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t restarts_seen_ ABSL_GUARDED_BY(mu_) = 0;
  bool superseded_ ABSL_GUARDED_BY(mu_) = false;  // By a restart of the job.
  absl::Duration timeout_ ABSL_GUARDED_BY(mu_) = absl::InfiniteDuration();
  absl::Time phase_began_ ABSL_GUARDED_BY(mu_);
  absl::Time progressed_at_ ABSL_GUARDED_BY(mu_);
  absl::Time heartbeat_at_ ABSL_GUARDED_BY(mu_);
  absl::Status given_up_ ABSL_GUARDED_BY(mu_);
  std::string hold_up_ ABSL_GUARDED_BY(mu_);
  absl::Time hold_up_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  std::shared_ptr<const SavePlan> plan_ ABSL_GUARDED_BY(mu_);
  absl::StatusOr<SaveOutcome> outcome_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
