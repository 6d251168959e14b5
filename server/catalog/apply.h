// What each log record does to the catalog.
#pragma once

#include "server/catalog/rows.h"
#include "shardkeep/v1/storage.pb.h"

namespace shardkeep::server {

// Depends only on the rows and the record, so a replay gives the same catalog. Whether a change is
// allowed was decided before it was logged. What refers to something unknown, as it can after a
// salvage, has no effect.
absl::StatusOr<RowChanges> ChangesFor(const Rows& rows, const v1::LogRecord& record);

// The version of the format to write a record in, given its changes. A release that passed over a
// tag would delete what the tag keeps. It reads the log's last record when it starts, so while the
// store has a tag, every record is of a version that makes it refuse.
absl::StatusOr<uint64_t> FormatVersionFor(const v1::LogRecord& record, const RowChanges& changes);

}  // namespace shardkeep::server
