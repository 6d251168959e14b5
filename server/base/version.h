// Which release this is.
#pragma once

namespace shardkeep::server {

// Such as "0.1.0".
inline const char* Version() { return SHARDKEEP_VERSION; }

}  // namespace shardkeep::server
