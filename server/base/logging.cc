#include "server/base/logging.h"

#include <poll.h>
#include <unistd.h>

#include <climits>
#include <nlohmann/json.hpp>

#include "absl/time/clock.h"
#include "common/mutex.h"
#include "common/status.h"

namespace shardkeep::server {
namespace {

Level log_threshold = Level::kInfo;
bool log_json = false;

std::string Dump(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

std::string Format(Level level, std::string_view event, std::initializer_list<LogField> fields) {
  constexpr std::array kLevels = {"info", "warning", "error"};
  nlohmann::ordered_json record = {
      {"time", absl::FormatTime("%FT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
      {"level", kLevels.at(static_cast<size_t>(level))},
      {"event", event}};
  for (const LogField& field : fields) {
    std::visit([&](const auto& value) { record[field.name] = value; }, field.value);
  }
  std::string line;
  if (log_json) {
    line = Dump(record);
  } else {
    for (const auto& [name, value] : record.items()) {
      line += fmt::format("{}{}={}", line.empty() ? "" : " ", name, Dump(value));
    }
  }
  return line + '\n';
}

// Standard error may be a pipe that nobody reads, and callers hold locks that the whole server
// needs. So a reader that has fallen behind is waited for once, briefly, and then loses lines.
class Sink {
 public:
  void Write(const std::string& line) {
    const MutexLock lock(mu_);
    const std::string notice =
        dropped_ == 0 ? "" : Format(Level::kWarning, "dropped log lines", {{"lines", dropped_}});
    const std::string text = (is_mid_line_ ? "\n" : "") + notice + line;
    std::string_view left = text;
    while (!left.empty()) {
      // A pipe that polls as writable has room for PIPE_BUF.
      pollfd out{.fd = STDERR_FILENO, .events = POLLOUT};
      if (poll(&out, 1, dropped_ == 0 ? kPatienceMs : 0) == 0) break;
      const ssize_t written =
          write(STDERR_FILENO, left.data(), std::min<size_t>(left.size(), PIPE_BUF));
      if (written <= 0) break;
      is_mid_line_ = left[written - 1] != '\n';
      left.remove_prefix(written);
    }
    dropped_ = left.empty() ? 0 : dropped_ + 1;
  }

 private:
  static constexpr int kPatienceMs = 200;

  Mutex mu_;
  int64_t dropped_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_mid_line_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace

LogField::LogField(std::string_view name, const absl::Status& status)
    : name(name), value(std::string(Message(status))) {}

void ConfigureLogging(Level threshold, bool json) {
  log_threshold = threshold;
  log_json = json;
}

void Log(Level level, std::string_view event, std::initializer_list<LogField> fields) {
  if (level < log_threshold) return;
  static auto* const sink = new Sink;  // Threads may log while the process exits.
  sink->Write(Format(level, event, fields));
}

}  // namespace shardkeep::server
