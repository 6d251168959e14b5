#include <unistd.h>

#include <set>

#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/key_tree.h"
#include "client/cli/table.h"
#include "client/operations/inspect.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

// Such as "4 shards on dim 0" or "2 x 4 grid".
std::string DescribeTiling(const StoredEntry& stored) {
  const int64_t count = std::ssize(stored.shards);
  std::vector<int64_t> cuts;
  size_t cut_dim = 0;
  double cells = 1;
  for (size_t d = 0; d < stored.entry.shape.size(); ++d) {
    std::set<int64_t> offsets;
    for (const StoredShard& shard : stored.shards) offsets.insert(shard.box.offsets[d]);
    cuts.push_back(std::ssize(offsets));
    cells *= static_cast<double>(offsets.size());
    if (offsets.size() > 1) cut_dim = d;
  }
  if (cuts[cut_dim] == count && cells == static_cast<double>(count)) {
    return fmt::format("{} shards on dim {}", count, cut_dim);
  }
  if (cells == static_cast<double>(count)) return absl::StrJoin(cuts, " x ") + " grid";
  return Count(count, "shard");
}

std::string DescribeSharding(const StoredEntry& stored) {
  if (stored.owner) return fmt::format("rank {}'s", *stored.owner);
  if (stored.replicas_differ) return "ranks differ";
  if (!stored.entry.tied_to.empty()) return "tied to " + stored.entry.tied_to;
  if (stored.entry.kind != EntryKind::kTensor) return "";
  return stored.shards.size() > 1 ? DescribeTiling(stored) : "whole";
}

std::string Heading(const CheckpointInfo& info) {
  Table table({{""}, {""}});
  table.Add({"Checkpoint", info.name + (info.pinned ? " (pinned)" : "")});
  if (info.step) table.Add({"Step", std::to_string(*info.step)});
  table.Add({"Saved", HumanTime(info.commit_time) + " by " + Count(info.world_size, "rank")});
  table.Add({"Size",
             fmt::format("{} in {}; added {} to the store", HumanBytes(info.logical_bytes),
                         Count(info.entries, "entry", "entries"), HumanBytes(info.stored_bytes))});
  if (!info.parent.empty()) table.Add({"Started from", info.parent});
  if (!info.tags.empty()) table.Add({"Tags", HumanTags(info)});
  if (!info.labels.empty()) table.Add({"Labels", HumanLabels(info.labels)});
  return table.ToString();
}

// A tree for people, and whole keys for grep.
std::vector<TreeLine> LinesFor(std::span<const InspectedEntry> entries) {
  std::vector<std::string_view> keys;
  for (const InspectedEntry& inspected : entries) keys.emplace_back(inspected.stored.entry.key);
  if (isatty(STDOUT_FILENO) != 0) return KeyTree(keys);
  std::vector<TreeLine> lines;
  lines.reserve(keys.size());
  for (const std::string_view key : keys) lines.push_back({std::string(key), lines.size()});
  return lines;
}

std::vector<std::string> Row(std::string label, const InspectedEntry& inspected) {
  const Entry& entry = inspected.stored.entry;
  const bool is_tensor = entry.kind == EntryKind::kTensor;
  std::vector<std::string> row = {
      std::move(label), std::string(is_tensor ? DTypeName(entry.dtype) : KindName(entry.kind)),
      is_tensor ? ShapeToString(entry.shape) : "", HumanBytes(BytesOf(entry)),
      DescribeSharding(inspected.stored)};
  if (const std::optional<TensorStats>& stats = inspected.stats) {
    for (const std::optional<double>& number : {stats->min, stats->max, stats->mean}) {
      row.push_back(number ? fmt::format("{:.6g}", *number) : "-");
    }
    row.push_back(std::to_string(stats->nans));
    row.push_back(std::to_string(stats->infinities));
  }
  return row;
}

std::string InspectionText(const Inspection& inspection, bool shards) {
  Table table({{"KEY"},
               {"DTYPE"},
               {"SHAPE"},
               Right("SIZE"),
               {"SHARDING"},
               Right("MIN"),
               Right("MAX"),
               Right("MEAN"),
               Right("NAN"),
               Right("INF")});
  for (const TreeLine& line : LinesFor(inspection.entries)) {
    if (!line.index) {
      table.Add({line.text});
      continue;
    }
    const InspectedEntry& inspected = inspection.entries[*line.index];
    table.Add(Row(line.text, inspected));
    const Entry& entry = inspected.stored.entry;
    if (!shards || entry.kind != EntryKind::kTensor) continue;
    for (const StoredShard& shard : inspected.stored.shards) {
      table.Add({"", "", shard.box.ToString(),
                 HumanBytes(shard.box.elements() * ElementBytes(entry.dtype)),
                 fmt::format("from rank {}", shard.rank)});
    }
  }
  return Heading(inspection.checkpoint) + "\n" + table.ToString();
}

Json InspectionJson(const Inspection& inspection, bool shards) {
  const auto entry_json = [&](const InspectedEntry& inspected) {
    const StoredEntry& stored = inspected.stored;
    Json::Object json = EntryJson(stored);
    json.emplace_back("shard_count", stored.shards.size());
    if (shards) json.emplace_back("shards", Json::ArrayOf(stored.shards, ShardJson));
    if (inspected.stats) json.emplace_back("stats", StatsJson(*inspected.stats));
    return json;
  };
  return Json::Object{{"checkpoint", CheckpointJson(inspection.checkpoint)},
                      {"entries", Json::ArrayOf(inspection.entries, entry_json)}};
}

Outcome RunInspect(const Arguments& arguments, Context& context) {
  const InspectOptions options{arguments.List("--keys"), arguments.Has("--stats"), context.call()};
  ASSIGN_OR_RETURN(const Inspection inspection,
                   Inspect(context.client(), arguments.Text("CHECKPOINT"), options));
  const bool shards = arguments.Has("--shards");
  context.Print([&] { return InspectionJson(inspection, shards); },
                [&] { return InspectionText(inspection, shards); });
  return ExitCode::kOk;
}

}  // namespace

Command InspectCommand() {
  return {.name = "inspect",
          .summary = "Show a checkpoint's keys, dtypes, shapes and sharding",
          .parameters = {CheckpointParameter("CHECKPOINT", "RUN/NAME, RUN/TAG or RUN/latest"),
                         KeysParameter(),
                         {.name = "--shards", .help = "List each shard and the rank that wrote it"},
                         {.name = "--stats", .help = "Add min, max, mean, and NaN and Inf counts"}},
          .examples = {"inspect llama/latest --stats",
                       "inspect llama/step-900 --keys '*.attn.*' --shards"},
          .run = RunInspect};
}

}  // namespace shardkeep::internal::cli
