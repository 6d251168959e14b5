#include "common/limits.h"

#include "common/status.h"

namespace shardkeep {

absl::Status LimitExceeded(std::string_view what, uint64_t actual, int64_t limit) {
  return Error({Reason::kLimitExceeded}, "too many {}: {}, and the limit is {}", what, actual,
               limit);
}

}  // namespace shardkeep
