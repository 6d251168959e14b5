// Who makes a call: this process's incarnation, and its count of calls.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "shardkeep/client.h"

namespace shardkeep::v1 {
class Member;
}  // namespace shardkeep::v1

namespace shardkeep::internal {

// The number of this rank's next call on a name, counting from `first`. Calls are counted for the
// whole process, so a rank may use a new Client for each. `kind` keeps the count of saves apart
// from that of loads.
uint64_t NumberCall(const Member& member, std::string_view kind, std::string_view name,
                    uint64_t first = 0);

// Fills in what `member` leaves unset.
absl::Status Identify(const Member& member, std::string_view kind, std::string_view name,
                      v1::Member* out);

// Names the calls that share one fair share of a busy server: a job's saves, or its loads. A call
// by one rank alone is a party to itself.
std::string PartyOf(const v1::Member& member, std::string_view kind);

}  // namespace shardkeep::internal
