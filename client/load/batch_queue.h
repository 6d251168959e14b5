// Shares a load's reads out among its threads, while more of them are still being planned.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "client/load/planned_read.h"

namespace shardkeep::internal {

// A read, and the flag that is set once it has filled its target.
struct PendingRead {
  const PlannedRead* planned;
  bool* arrived;
};

// What one request asks for, in the order in which it is stored.
struct Batch {
  std::vector<PendingRead> reads;
  // The size of the whole pieces, which is what the server must read.
  int64_t stored_bytes = 0;
  int packs = 0;
  bool has_parts = false;
};

// Thread-safe. A server is known by its index in the list. Batches live as long as the queue.
class BatchQueue {
 public:
  explicit BatchQueue(std::vector<std::string> servers)
      : servers_(std::move(servers)), queues_(servers_.size()) {}

  const std::vector<std::string>& servers() const { return servers_; }

  void Add(std::vector<PendingRead> reads);
  // No more will be added.
  void Close();
  // How many batches have been added.
  size_t size();

  // The first server from `start` on that has unclaimed batches. Nothing once none ever will.
  absl::StatusOr<std::optional<size_t>> AwaitWork(size_t start, const Tick& tick);
  // Some batches that follow one another, so that a thread reads its packs from front to back.
  // There are few enough to leave work for the other `threads`, and none if none are unclaimed.
  std::vector<const Batch*> ClaimRun(size_t server, int threads);

 private:
  struct Queue {
    std::deque<Batch> batches;
    size_t claimed = 0;
  };

  const std::vector<std::string> servers_;
  Mutex mu_;
  CondVar changed_;
  std::vector<Queue> queues_ ABSL_GUARDED_BY(mu_);
  size_t size_ ABSL_GUARDED_BY(mu_) = 0;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace shardkeep::internal
