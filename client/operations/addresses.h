// Servers' addresses where users write them: in shardkeep:// URLs, and by mistake in names.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "shardkeep/client.h"

namespace shardkeep::internal {

struct Url {
  // Either may be empty.
  std::string server;
  std::string name;
};

// Splits shardkeep://SERVER/NAME, in which only the server is percent-encoded. Nothing for any
// other text.
std::optional<Url> ParseUrl(std::string_view text);

// A warning, if writing to `name` would begin a run that looks as if it were meant for another
// server. Otherwise empty. Ask before the write.
std::string AddressWarning(const Client& client, std::string_view name, const CallOptions& call);

}  // namespace shardkeep::internal
