// Fetches planned reads into a load's targets, and remembers which have arrived.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/load/planned_read.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/frame.h"

namespace shardkeep::internal {

// One for the whole of a load, so that a retry fetches nothing twice.
class Download {
 public:
  Download(std::string_view checkpoint, CallMonitor& monitor)
      : checkpoint_(checkpoint), monitor_(monitor) {}

  // Fetches on other threads, while this one runs `supervise` every tick. Each call must be given
  // the same regions in the same order. UNAVAILABLE asks for a new plan and another call.
  absl::Status Fetch(std::span<const PlannedRead> reads,
                     const std::vector<std::string>& data_servers,
                     absl::FunctionRef<absl::Status()> supervise);

  int64_t received_bytes() const { return received_bytes_; }

 private:
  using Batch = std::vector<uint32_t>;  // Indexes into reads_.

  // What has yet to arrive from one server, in the order in which it is stored.
  struct Queue {
    std::string server;
    std::vector<Batch> batches;
    std::atomic<size_t> unclaimed = 0;
  };
  using NextBatch = absl::FunctionRef<const Batch*()>;
  using Work = absl::FunctionRef<absl::Status(const std::string& server, NextBatch, const Tick&)>;

  std::vector<Queue> MakeQueues(const std::vector<std::string>& servers) const;
  // Shares the batches out among threads, in runs, so that each reads its packs from front to back.
  absl::Status Share(const std::vector<std::string>& servers, Work work,
                     absl::FunctionRef<absl::Status()> supervise);
  absl::Status ReadLentPacks(const std::string& server, NextBatch next, const Tick& tick);
  absl::Status Receive(const std::string& server, NextBatch next, const Tick& tick);
  absl::Status ReceiveOnOneStream(const std::string& server, const Batch* first, NextBatch next,
                                  const Tick& tick);
  absl::Status Take(const Batch& batch, const Inbound& frame);
  absl::Status Place(const PlannedRead& read, const v1::PieceHeader& sent, SliceReader& payload);
  absl::Status Refusal(const PlannedRead& read, v1::ReadOutcome outcome);

  const std::string checkpoint_;
  CallMonitor& monitor_;
  std::span<const PlannedRead> reads_;
  std::vector<uint8_t> arrived_;
  std::atomic<int64_t> received_bytes_ = 0;
  // Packs that were missing under an earlier plan, and under this one.
  absl::flat_hash_set<std::string> missed_before_;
  Mutex mu_;
  std::vector<std::string> missed_now_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::internal
