// Between the wire's messages and the types that client and server compute with.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/entry.h"
#include "shardkeep/retention.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep {

void ToProto(const Box& box, v1::Box* out);
void ToProto(const Entry& entry, v1::Entry* out);

// Not yet checked against any shape.
Box FromProto(const v1::Box& box);
// Checked with ValidateEntry.
absl::StatusOr<Entry> FromProto(const v1::Entry& entry);
// A number too large for its field becomes the largest that fits, which keeps as much.
Retention FromProto(const v1::Retention& policy);

absl::Status ValidateMember(const v1::Member& member);

// A failure in the form that gRPC carries, cut to fit its limit on trailers.
struct WireStatus {
  int code = 0;
  std::string message;
  std::string details;
};

WireStatus ToWire(const absl::Status& status);
absl::Status FromWire(const WireStatus& status);
// From WireStatus::details alone, which repeat the rest. Empty details are OK.
absl::Status FromDetails(const std::string& details);

}  // namespace shardkeep
