#include "client/operations/as_json.h"

#include <fmt/core.h>

#include "client/operations/phase.h"

namespace shardkeep::internal {
namespace {

Json::Object TypeJson(const Entry& entry) {
  const bool is_tensor = entry.kind == EntryKind::kTensor;
  return {{"kind", KindName(entry.kind)},
          {"dtype", is_tensor ? Json(DTypeName(entry.dtype)) : Json()},
          {"shape", is_tensor ? Json::ArrayOf(entry.shape) : Json()},
          {"bytes", BytesOf(entry)}};
}

Json DifferenceJson(const Difference& d) {
  return Json::Object{{"key", d.key},
                      {"rank", d.rank},
                      {"change", ChangeName(d.change)},
                      {"before", d.before ? TypeJson(*d.before) : Json()},
                      {"after", d.after ? TypeJson(*d.after) : Json()},
                      {"max_difference", d.max_difference}};
}

Json RankJson(const RankProgress& rank) {
  return Json::Object{{"rank", rank.rank},
                      {"done_bytes", rank.done_bytes},
                      {"total_bytes", rank.total_bytes},
                      {"connected", rank.connected}};
}

}  // namespace

std::string_view KindName(EntryKind kind) {
  if (kind == EntryKind::kTensor) return "tensor";
  return kind == EntryKind::kValue ? "value" : "file";
}

int64_t BytesOf(const Entry& entry) {
  return Box::Whole(entry.shape).elements() * ElementBytes(entry.dtype);
}

std::string IdOf(const Operation& operation) { return fmt::format("{:016x}", operation.id); }

Json TimeJson(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone());
}

Json::Object CheckpointJson(const CheckpointInfo& info) {
  return {{"name", info.name},
          {"version", info.version},
          {"step", info.step},
          {"labels", info.labels},
          {"commit_time", TimeJson(info.commit_time)},
          {"world_size", info.world_size},
          {"entries", info.entries},
          {"logical_bytes", info.logical_bytes},
          {"stored_bytes", info.stored_bytes},
          {"pinned", info.pinned},
          {"tags", Json::ArrayOf(info.tags)},
          {"parent", info.parent.empty() ? Json() : info.parent}};
}

Json RunJson(const RunInfo& run) {
  return Json::Object{
      {"name", run.name}, {"checkpoints", run.checkpoints}, {"latest", CheckpointJson(run.latest)}};
}

Json RetentionJson(const Retention& policy) {
  return Json::Object{{"keep_last", policy.keep_last},
                      {"keep_every_steps", policy.keep_every_steps},
                      {"keep_best", policy.keep_best},
                      {"best_label", policy.best_label},
                      {"best_is_highest", policy.best_is_highest},
                      {"keep_within_seconds", absl::ToInt64Seconds(policy.keep_within)},
                      {"keep_unscored", policy.keep_unscored}};
}

Json::Object EntryJson(const StoredEntry& stored) {
  Json::Object json = TypeJson(stored.entry);
  json.emplace(json.begin(), "key", stored.entry.key);
  json.emplace_back("tied_to", stored.entry.tied_to.empty() ? Json() : stored.entry.tied_to);
  json.emplace_back("rank", stored.owner);
  json.emplace_back("replicas_differ", stored.replicas_differ);
  return json;
}

Json ShardJson(const StoredShard& shard) {
  return Json::Object{{"offsets", Json::ArrayOf(shard.box.offsets)},
                      {"sizes", Json::ArrayOf(shard.box.sizes)},
                      {"rank", shard.rank}};
}

Json::Object StatsJson(const TensorStats& stats) {
  return Json::Object{{"min", stats.min},
                      {"max", stats.max},
                      {"mean", stats.mean},
                      {"nans", stats.nans},
                      {"infinities", stats.infinities}};
}

Json DiffJson(const DiffReport& report) {
  return Json::Object{{"before", report.before},
                      {"after", report.after},
                      {"differences", Json::ArrayOf(report.differences, DifferenceJson)},
                      {"identical", report.identical},
                      {"notes", Json::ArrayOf(report.notes)}};
}

Json OperationJson(const Operation& operation) {
  return Json::Object{{"id", IdOf(operation)},
                      {"name", operation.name},
                      {"job", operation.job},
                      {"phase", PhaseName(operation.phase)},
                      {"world_size", operation.world_size},
                      {"age_seconds", absl::ToDoubleSeconds(operation.age)},
                      {"idle_seconds", absl::ToDoubleSeconds(operation.idle)},
                      {"ranks", Json::ArrayOf(operation.ranks, RankJson)},
                      {"waiting_for", Json::ArrayOf(operation.waiting_for)}};
}

Json StatusJson(const ServerStatus& status) {
  return Json::Object{{"version", status.version},
                      {"start_time", TimeJson(status.start_time)},
                      {"read_only_reason", status.read_only_reason},
                      {"capacity_bytes", status.capacity_bytes},
                      {"free_bytes", status.free_bytes},
                      {"checkpoints", status.checkpoints},
                      {"logical_bytes", status.logical_bytes},
                      {"reused_bytes", status.reused_bytes},
                      {"pack_bytes", status.pack_bytes},
                      {"damaged_pieces", status.damaged_pieces},
                      {"open_descriptors", status.open_descriptors},
                      {"descriptor_limit", status.descriptor_limit},
                      {"refused_connections", status.refused_connections},
                      {"data_servers", Json::ArrayOf(status.data_servers)},
                      {"operations", Json::ArrayOf(status.operations, OperationJson)}};
}

}  // namespace shardkeep::internal
