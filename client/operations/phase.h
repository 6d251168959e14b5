// What users call the phases of a save or load.
#pragma once

#include <string_view>

#include "shardkeep/admin.h"

namespace shardkeep::internal {

inline std::string_view PhaseName(Operation::Phase phase) {
  switch (phase) {
    case Operation::Phase::kJoining:
      return "joining";
    case Operation::Phase::kPlanning:
      return "planning";
    case Operation::Phase::kWriting:
      return "writing";
    case Operation::Phase::kCommitting:
      return "committing";
    case Operation::Phase::kLoading:
      return "loading";
  }
  return "unknown";  // From a newer server.
}

}  // namespace shardkeep::internal
