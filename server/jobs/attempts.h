// Tells the attempts of a job apart, although they may share a job id.
//
// When a rank comes back as another process, the job has restarted. The process that it replaces is
// retired, and so is every other that was running while that one was: they were one attempt. A
// retired process is refused from then on, so what it holds never joins the new attempt's state.
//
// That history is lost with the server. So processes also carry the identity of the attempt that
// they last saved with, and one that finds itself among other processes is retired too.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/mutex.h"

namespace shardkeep::v1 {
class Member;
}  // namespace shardkeep::v1

namespace shardkeep::server {

// One incarnation of one rank.
class Process {
 public:
  bool retired() const { return retired_; }
  uint64_t incarnation() const { return incarnation_; }
  // By the server's steady clock. Too late, if the process has not said how old it is.
  absl::Time started() const { return started_; }

 private:
  friend class Attempts;
  mutable std::atomic<bool> retired_ = false;
  absl::Time started_;
  uint64_t incarnation_ = 0;
  // The rest is guarded by Attempts::mu_.
  int calls_ = 0;
  absl::Time entered_;
  absl::Time left_;
};

absl::Status JobRestarted(std::string_view job);

// Thread-safe.
class Attempts {
 public:
  // A process with a call in progress.
  class Presence {
   public:
    Presence(Attempts& attempts, std::shared_ptr<Process> process)
        : attempts_(attempts), process_(std::move(process)) {}
    ~Presence() { attempts_.Leave(*process_); }
    Presence(const Presence&) = delete;
    Presence& operator=(const Presence&) = delete;

    std::shared_ptr<const Process> process() const { return process_; }

   private:
    Attempts& attempts_;
    const std::shared_ptr<Process> process_;
  };

  explicit Attempts(const Clock& clock) : clock_(clock) {}

  // Reason::kJobRestarted for a retired process. `member` is valid.
  absl::StatusOr<std::unique_ptr<Presence>> Enter(std::string_view project,
                                                  const v1::Member& member);

  void Retire(const Process& process) {
    process.retired_ = true;
    ++restarts_;
  }

  // Grows whenever processes are retired.
  uint64_t restarts() const { return restarts_; }

  // Forgets jobs that have long been silent.
  void Expire();

 private:
  struct Group {
    // Each rank's last few processes, the current one last.
    absl::flat_hash_map<uint32_t, std::vector<std::shared_ptr<Process>>> ranks;
    // A process that started before this belongs to a retired attempt.
    absl::Time retired_before = absl::InfinitePast();
    absl::Time used;
  };

  void RetireAttempt(Group& group, const Process& replaced, absl::Time now);
  void Leave(Process& process);

  const Clock& clock_;
  std::atomic<uint64_t> restarts_ = 0;
  Mutex mu_;
  std::map<std::string, Group> groups_ ABSL_GUARDED_BY(mu_);
};

// Identifies the call that the ranks of a group make together. A call by one rank alone is told
// from others by `request_id`.
uint64_t CallId(std::string_view kind, std::string_view name, const v1::Member& member,
                uint64_t request_id);

}  // namespace shardkeep::server
