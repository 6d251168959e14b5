#include "common/parallel.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace shardkeep {

absl::Status ParallelFor(size_t count, size_t threads,
                         absl::FunctionRef<absl::Status(size_t)> task) {
  std::atomic<size_t> next = 0;
  std::vector<absl::Status> outcomes(std::max<size_t>(threads, 1));
  const auto work = [&](size_t thread) {
    for (size_t i = next++; i < count; i = next++) {
      outcomes[thread] = task(i);
      if (!outcomes[thread].ok()) next = count;
    }
  };
  std::vector<std::jthread> helpers;
  for (size_t thread = 1; thread < outcomes.size(); ++thread) helpers.emplace_back(work, thread);
  work(0);
  helpers.clear();
  for (const absl::Status& outcome : outcomes) outcomes.front().Update(outcome);
  return outcomes.front();
}

}  // namespace shardkeep
