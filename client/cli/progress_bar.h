// A progress bar on standard error.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "client/formats/progress.h"

namespace shardkeep::internal::cli {

// Draws nothing unless standard error is a terminal, and leaves nothing behind.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  // Must not outlive the bar.
  Progress Callback();

  // Call before printing anything else.
  void Clear();

 private:
  void Draw(int64_t done_bytes, int64_t total_bytes);

  const bool is_terminal_;
  const absl::Time start_;
  absl::Time drawn_ = absl::InfinitePast();
};

}  // namespace shardkeep::internal::cli
