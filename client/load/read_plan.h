// The reads that fill a load's targets, taken from the server page by page.
#pragma once

#include <google/protobuf/arena.h>

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "client/load/planned_read.h"
#include "client/rpc/stream.h"

namespace shardkeep::internal {

// One for each attempt at a load. It borrows its arguments.
class ReadPlan {
 public:
  // `ids` has each target's entry.
  ReadPlan(Stream& session, CallMonitor& monitor, std::span<const LoadTarget> targets,
           std::span<const uint32_t> ids, bool wants_deltas)
      : session_(session),
        monitor_(monitor),
        targets_(targets),
        ids_(ids),
        wants_deltas_(wants_deltas),
        unasked_(targets) {}

  // Once it is, the reads are known to fill every target exactly.
  bool is_whole() const { return unasked_.empty() && asked_.empty(); }
  // Whether reading may begin before then. An older server orders the reads badly for that.
  bool is_streamed() const { return is_streamed_; }
  absl::Status ReceivePage(const Tick& tick);

  // A read stays where it is when more are added, so other threads may keep pointers to it.
  const std::deque<PlannedRead>& reads() const { return reads_; }
  // From the latest page that had them.
  const std::vector<std::string>& data_servers() const { return data_servers_; }
  bool direct() const { return direct_; }

 private:
  absl::Status Ask(const Tick& tick);
  absl::Status CheckCoverage() const;

  Stream& session_;
  CallMonitor& monitor_;
  const std::span<const LoadTarget> targets_;
  const std::span<const uint32_t> ids_;
  const bool wants_deltas_;
  std::span<const LoadTarget> asked_;  // The batch whose pages are coming.
  std::span<const LoadTarget> unasked_;
  google::protobuf::Arena arena_;
  std::deque<PlannedRead> reads_;
  std::vector<std::string> data_servers_;
  bool direct_ = false;
  bool is_streamed_ = false;
};

}  // namespace shardkeep::internal
