// Typed details of a failure. Branch on these and on the status code, never on the message.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace shardkeep {

// The numbers are those of the wire API. A newer server may send one that is not listed here.
enum class Reason : uint8_t {
  kUnspecified = 0,   // The status code says it all.
  kRanksDisagree,     // INVALID_ARGUMENT: on a dtype, shape, nesting, world size or option.
  kBadTiling,         // INVALID_ARGUMENT: shards leave a gap or overlap.
  kReplicasDiffer,    // INVALID_ARGUMENT: ranks hold different data for one large shard.
  kLimitExceeded,     // INVALID_ARGUMENT: past a documented limit.
  kRanksMissing,      // DEADLINE_EXCEEDED: ranks never joined.
  kRanksStalled,      // DEADLINE_EXCEEDED: ranks died or stopped making progress.
  kRankFailed,        // ABORTED: another rank gave up; the message has its text.
  kJobRestarted,      // ABORTED: a newer attempt uses this job id.
  kOverwriteRace,     // ABORTED: the checkpoint changed while this save was replacing it.
  kPinned,            // FAILED_PRECONDITION: a pinned checkpoint cannot be replaced or deleted.
  kStateMismatch,     // FAILED_PRECONDITION: a load asked for what the checkpoint does not hold.
  kDamaged,           // DATA_LOSS: stored bytes are gone or fail their digest.
  kDamagedInTransit,  // UNAVAILABLE: bytes changed between the two ends. Clients retry.
  kReadOnly,          // FAILED_PRECONDITION: the server stopped writing after a storage fault.
  kObjectStore,       // UNAVAILABLE: the object store failed or refused. A change may yet appear.
};

struct ErrorInfo {
  Reason reason = Reason::kUnspecified;
  // The keys and ranks at fault. Long lists are cut to their first few.
  std::vector<std::string> keys = {};
  std::vector<int> ranks = {};
};

// Empty for a status that carries no details.
ErrorInfo GetErrorInfo(const absl::Status& status);

}  // namespace shardkeep
