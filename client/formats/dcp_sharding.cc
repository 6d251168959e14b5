#include "client/formats/dcp_sharding.h"

#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr char kShardingField[] = "DCP_SHARDING_INFO";
constexpr char kVersionField[] = "DCP_VERSION";

}  // namespace

absl::StatusOr<std::optional<ShardPlaces>> TakeShardPlaces(Metadata& metadata) {
  metadata.erase(kVersionField);
  const auto field = metadata.extract(kShardingField);
  if (field.empty()) return std::nullopt;

  const absl::StatusOr<Json> json = Json::Parse(field.mapped());
  if (!json.ok()) return Annotate(json.status(), kShardingField);
  if (json->object() == nullptr) return InvalidArgument("{} is not an object", kShardingField);
  ShardPlaces placements;
  for (const auto& [key, value] : *json->object()) {
    std::optional<Dims> offsets = DimsFromJson(value["saved_offsets"]);
    if (!offsets) return InvalidArgument("{} has no valid saved_offsets", Quote(key));
    placements[key] = {*std::move(offsets), DimsFromJson(value["whole_shape"])};
  }
  return placements;
}

void PutShardPlaces(const ShardPlaces& placements, Metadata& metadata) {
  Json::Object members;
  for (const auto& [key, placement] : placements) {
    Json::Object fields = {{"saved_offsets", Json::ArrayOf(placement.offsets)}};
    if (placement.whole_shape) {
      fields.emplace_back("whole_shape", Json::ArrayOf(*placement.whole_shape));
    }
    members.emplace_back(key, std::move(fields));
  }
  metadata[kShardingField] = Json(std::move(members)).Compact();
  metadata[kVersionField] = "1.0";
}

}  // namespace shardkeep::internal
