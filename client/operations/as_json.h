// Results as JSON, for the command's --json and for the page.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "client/formats/json.h"
#include "client/operations/diff.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal {

// "tensor", "value" or "file".
std::string_view KindName(EntryKind kind);
int64_t BytesOf(const Entry& entry);
// Text even in JSON, whose readers often round 64-bit numbers.
std::string IdOf(const Operation& operation);

// RFC 3339, in UTC.
Json TimeJson(absl::Time time);
Json::Object CheckpointJson(const CheckpointInfo& info);
Json RunJson(const RunInfo& run);
Json RetentionJson(const Retention& policy);

// The dtype and shape are null unless the entry is a tensor.
Json::Object EntryJson(const StoredEntry& stored);
Json ShardJson(const StoredShard& shard);
Json::Object StatsJson(const TensorStats& stats);
Json DiffJson(const DiffReport& report);

Json OperationJson(const Operation& operation);
Json StatusJson(const ServerStatus& status);

}  // namespace shardkeep::internal
