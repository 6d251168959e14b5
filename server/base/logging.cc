#include "server/base/logging.h"

#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/time/clock.h"
#include "common/status.h"

namespace shardkeep {
namespace {

Level log_threshold = Level::kInfo;
bool log_json = false;

std::string Dump(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

LogField::LogField(std::string_view name, const absl::Status& status)
    : name(name), value(std::string(Message(status))) {}

void ConfigureLogging(Level threshold, bool json) {
  log_threshold = threshold;
  log_json = json;
}

void Log(Level level, std::string_view event, std::initializer_list<LogField> fields) {
  if (level < log_threshold) return;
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
  std::fputs((line + '\n').c_str(), stderr);  // A closed stderr must not stop the server.
}

}  // namespace shardkeep
