// Which processes are the ranks of one load.
//
// A job that runs again under the same id counts its calls from 0 again, so its load looks like the
// last run's. And ranks may start far apart, even one after another has ended. What tells a later
// load from a late rank is that the earlier one is over: all its ranks have finished, one of them
// has come back as another process, or one broke off before the newcomer started.
//
// That leaves one doubt. A process that starts after every rank so far has finished is either a
// late rank, or the first of a new attempt whose predecessor died between its ranks' loads. It is
// taken for a late rank, and remembered as a latecomer in case a successor proves that wrong.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "server/jobs/attempts.h"

namespace shardkeep::server {

// Not thread-safe.
class Attendance {
 public:
  enum class Arrival { kFellow, kLatecomer, kSuccessor };

  explicit Attendance(int world_size) : world_size_(world_size) {}

  // `restarts` is Attempts::restarts.
  Arrival Classify(int rank, const Process& process, uint64_t restarts);
  // The attendance of the load that a successor begins. It has the latecomers that were still
  // loading when the successor started, since they are its fellows.
  Attendance ForSuccessor(int rank, const Process& process) const;

  // A stream of that rank's begins, and ends. Unless it has `finished`, it broke.
  void Enter(int rank, std::shared_ptr<const Process> process, absl::Time now);
  void Leave(int rank, bool finished, absl::Time now);

  bool Has(int rank, const Process& process) const;
  bool empty() const { return ranks_.empty(); }
  bool complete() const { return finished_ >= world_size_; }
  bool has_latecomers() const { return gap_ != absl::InfiniteFuture(); }
  std::vector<std::shared_ptr<const Process>> Processes() const;

 private:
  struct Rank {
    std::shared_ptr<const Process> process;
    absl::Time left_at;
    int streams = 0;
    bool finished = false;
  };

  bool IsLate(const Process& process) const;

  int world_size_;
  std::map<int, Rank> ranks_;
  std::map<int, absl::Time> broken_at_;  // By rank, until it is back.
  int streams_ = 0;
  int finished_ = 0;
  absl::Time left_at_ = absl::InfiniteFuture();
  // When the ranks before the newest latecomer were last heard from.
  absl::Time gap_ = absl::InfiniteFuture();
  uint64_t restarts_seen_ = 0;
  bool has_retired_ = false;
};

}  // namespace shardkeep::server
