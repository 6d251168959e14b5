// What each log record does to the catalog.
#pragma once

#include "server/catalog/rows.h"
#include "shardkeep/v1/storage.pb.h"

namespace shardkeep::server {

// Depends only on the rows and the record, so a replay gives the same catalog. Whether a change is
// allowed was decided before it was logged. What refers to something unknown, as it can after a
// salvage, has no effect.
absl::StatusOr<RowChanges> ChangesFor(const Rows& rows, const v1::LogRecord& record);

// The lowest version of the format that can hold a record, or a row. A release that passed over a
// tag or a rule would delete what it keeps.
uint64_t FormatVersionFor(const v1::LogRecord& record);
uint64_t FormatVersionFor(std::string_view key, std::string_view row);

}  // namespace shardkeep::server
