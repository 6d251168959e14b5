#include "client/cli/progress_bar.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/time/clock.h"
#include "client/cli/describe.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

constexpr int64_t kBarWidth = 20;

size_t TerminalWidth() {
  winsize size = {};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string Line(int64_t done_bytes, int64_t total_bytes, absl::Duration spent) {
  const double share = static_cast<double>(done_bytes) / static_cast<double>(total_bytes);
  std::string line = fmt::format("[{:<{}}] {:3.0f}%  {} of {}",
                                 std::string(done_bytes * kBarWidth / total_bytes, '='), kBarWidth,
                                 100 * share, HumanBytes(done_bytes), HumanBytes(total_bytes));
  if (spent > absl::Seconds(1) && done_bytes > 0) {
    const double rate = static_cast<double>(done_bytes) / absl::ToDoubleSeconds(spent);
    line += fmt::format("  {}/s  {} left", HumanBytes(static_cast<int64_t>(rate)),
                        HumanDuration(spent / share - spent));
  }
  return line;
}

}  // namespace

ProgressBar::ProgressBar() : is_terminal_(isatty(STDERR_FILENO) != 0), start_(absl::Now()) {}

Progress ProgressBar::Callback() {
  return [this](int64_t done_bytes, int64_t total_bytes) { Draw(done_bytes, total_bytes); };
}

void ProgressBar::Clear() {
  if (drawn_ != absl::InfinitePast()) std::fputs("\r\x1b[K", stderr);
  drawn_ = absl::InfinitePast();
}

void ProgressBar::Draw(int64_t done_bytes, int64_t total_bytes) {
  const absl::Time now = absl::Now();
  if (!is_terminal_ || now - drawn_ < absl::Milliseconds(100)) return;
  drawn_ = now;
  const std::string line = total_bytes > 0
                               ? Line(std::min(done_bytes, total_bytes), total_bytes, now - start_)
                               : HumanBytes(done_bytes);
  std::fputs(fmt::format("\r{}\x1b[K", line.substr(0, TerminalWidth() - 1)).c_str(), stderr);
}

}  // namespace shardkeep::internal::cli
