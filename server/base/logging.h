// Structured logs: one line on stderr for each event, as key=value pairs or as JSON.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <variant>

#include "absl/status/status.h"

namespace shardkeep::server {

enum class Level { kInfo, kWarning, kError, kOff };

struct LogField {
  LogField(std::string_view name, std::string_view text) : name(name), value(std::string(text)) {}
  LogField(std::string_view name, std::integral auto number)
      : name(name), value(static_cast<int64_t>(number)) {}
  LogField(std::string_view name, const absl::Status& status);

  std::string_view name;
  std::variant<std::string, int64_t> value;
};

// Call it before starting threads.
void ConfigureLogging(Level threshold, bool json);

// `event` is fixed text. What comes from users goes in fields, which are escaped.
void Log(Level level, std::string_view event, std::initializer_list<LogField> fields = {});

}  // namespace shardkeep::server
