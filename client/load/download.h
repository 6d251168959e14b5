// Fetches planned reads into a load's targets, and remembers which have arrived.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/load/batch_queue.h"
#include "client/load/read_plan.h"
#include "common/digest.h"

namespace shardkeep::internal {

// One for the whole of a load, so that a retry fetches nothing twice.
//
// It begins in a hurry: the server sends whole pieces unchecked, and they are hashed where they
// land. If one fails its digest, the fault may lie with the disk, with the network, or with two
// targets that share memory. So from then on both ends check each piece apart, and tell these from
// each other.
class Download {
 public:
  Download(std::string_view checkpoint, CallMonitor& monitor)
      : checkpoint_(checkpoint), monitor_(monitor) {}

  // Fetches on other threads, while this one receives the rest of the plan and then runs
  // `supervise` every tick. UNAVAILABLE asks for a new plan and another call.
  absl::Status Fetch(ReadPlan& plan, absl::FunctionRef<absl::Status()> supervise);

  int64_t received_bytes() const { return received_bytes_; }

 private:
  struct Arrival {
    // A hash of the read's target and region. After an upgrade, the server may plan in another
    // order.
    size_t read = 0;
    bool arrived = false;
  };
  // One run through the reads that have not arrived.
  struct Pass {
    BatchQueue queue;
    bool direct = false;
    bool unchecked = false;
    bool tries_lent_packs = false;
    int threads = 1;
    size_t queued_reads = 0;
    std::atomic<size_t> next_start = RandomId() % queue.servers().size();
  };

  absl::Status Run(ReadPlan& plan, bool tries_lent_packs,
                   absl::FunctionRef<absl::Status()> supervise);
  void QueueNewReads(const ReadPlan& plan, Pass& pass);
  absl::Status Work(Pass& pass, const Tick& tick);
  absl::Status ReadLentPacks(Pass& pass, const Tick& tick);
  absl::Status ReceiveOnOneStream(Pass& pass, size_t server, const Tick& tick);
  absl::Status Take(const Pass& pass, const Batch& batch, const v1::ReadResponse& reply,
                    PayloadReader& payload);
  absl::Status Place(const Pass& pass, const PlannedRead& read, const v1::PieceHeader& sent,
                     PayloadReader& payload, Hasher& hasher);
  // Returns whether the target now has its elements.
  absl::StatusOr<bool> Patch(const PlannedRead& read, const v1::ReadResult& result,
                             PayloadReader& payload);
  absl::Status Refusal(const PlannedRead& read, v1::ReadOutcome outcome);

  const std::string checkpoint_;
  CallMonitor& monitor_;
  std::deque<Arrival> arrivals_;  // For each read of the plan.
  std::atomic<int64_t> received_bytes_ = 0;
  std::atomic<bool> is_careful_ = false;
  std::atomic<bool> has_misfits_ = false;  // Deltas of this pass that did not fit their targets.
  // Packs that were missing under an earlier plan, and under this one.
  absl::flat_hash_set<std::string> missed_before_;
  Mutex mu_;
  std::vector<std::string> missed_now_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::internal
