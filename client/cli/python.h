// Handing the formats that are pickles over to the Python package.
#pragma once

#include "absl/status/statusor.h"
#include "client/cli/context.h"
#include "client/formats/json.h"
#include "client/formats/progress.h"

namespace shardkeep::internal::cli {

// Runs one request of shardkeep._handover, which describes the exchange, and returns its result.
//
// The interpreter is $SHARDKEEP_PYTHON, or the python3 beside this program as in a virtual
// environment, or the one on PATH.
absl::StatusOr<Json> CallPython(const Context& context, std::string_view method,
                                Json::Object arguments, const Progress& progress);

// A path as the Python side takes it. JSON cannot carry every file name as text.
Json PathJson(std::string_view path);

}  // namespace shardkeep::internal::cli
