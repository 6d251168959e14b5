// The threads that enforce deadlines, reclaim space and look for rot.
#pragma once

#include <cstdint>
#include <string_view>
#include <thread>

#include "common/limits.h"
#include "server/base/pace.h"
#include "server/base/threads.h"

namespace shardkeep::server {

struct Store;

struct UpkeepOptions {
  // The most that compaction rewrites, and that the scrub reads, in a second.
  int64_t bytes_per_second = 100 * kMiB;
  // From the end of one scrub to the start of the next. Zero means never.
  absl::Duration scrub_interval = absl::Hours(24 * 7);
};

// Destroying it stops them.
class Background {
 public:
  Background(Store& store, const UpkeepOptions& options);
  ~Background() { stop_.Stop(); }

 private:
  void CollectForever();
  void ScrubForever();
  absl::Status Throttle(int64_t bytes);

  Store& store_;
  const UpkeepOptions options_;
  StopSignal stop_;
  Periodic deadlines_;
  Periodic housekeeping_;
  std::jthread collector_;
  std::jthread scrubber_;
};

}  // namespace shardkeep::server
