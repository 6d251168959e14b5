// What the server counts since its start. Thread-safe.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "absl/time/time.h"

namespace shardkeep::server {

using Counter = std::atomic<int64_t>;

struct Histogram {
  static constexpr std::array kBoundsSeconds = {0.001, 0.005, 0.025, 0.1,  0.25,  1.0,
                                                2.5,   10.0,  30.0,  60.0, 300.0, 1800.0};

  void Observe(absl::Duration duration) {
    const auto* bound = std::ranges::lower_bound(kBoundsSeconds, absl::ToDoubleSeconds(duration));
    ++counts.at(bound - kBoundsSeconds.begin());
    sum_us += absl::ToInt64Microseconds(duration);
  }

  // Not cumulative. The last is for what exceeds every bound.
  std::array<Counter, kBoundsSeconds.size() + 1> counts{};
  Counter sum_us{};
};

struct Metrics {
  Counter received_bytes{};
  Counter sent_bytes{};
  Counter reused_bytes{};
  Counter window_bytes{};
  Counter lent_packs{};
  Counter direct_calls{};
  Counter refused_deltas{};
  Counter delta_reads{};
  Counter deltas_formed{};
  Counter plan_cache_hits{};
  Counter plan_cache_misses{};
  Counter saves_committed{};
  Counter saves_failed{};
  Counter loads_opened{};
  Counter collected_bytes{};
  Counter compacted_bytes{};
  Counter verified_bytes{};
  Counter refused_calls{};
  Counter object_store_requests{};
  Counter object_store_retries{};
  Counter object_store_failures{};
  Counter disk_cache_hits{};
  Counter disk_cache_misses{};

  Histogram save_join;
  Histogram save_plan;
  Histogram save_write;
  Histogram save_commit;
  Histogram load_open;
  Histogram load_whole;
};

}  // namespace shardkeep::server
