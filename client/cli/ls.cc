#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/table.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

std::string StepOf(const CheckpointInfo& info) {
  return info.step ? std::to_string(*info.step) : "";
}

std::string RunsText(std::span<const RunInfo> runs) {
  if (runs.empty()) return "No checkpoints yet.\n";
  Table table({{"RUN"}, Right("CHECKPOINTS"), {"LATEST"}, Right("STEP"), {"SAVED"}, Right("SIZE")});
  for (const RunInfo& run : runs) {
    table.Add({run.name, std::to_string(run.checkpoints),
               run.latest.name.substr(run.latest.name.rfind('/') + 1), StepOf(run.latest),
               HumanTime(run.latest.commit_time), HumanBytes(run.latest.logical_bytes)});
  }
  return table.ToString();
}

std::string CheckpointsText(std::span<const CheckpointInfo> checkpoints) {
  Table table({{"NAME"},
               Right("STEP"),
               {"SAVED"},
               Right("RANKS"),
               Right("SIZE"),
               Right("STORED"),
               {"PINNED"},
               {"TAGS"},
               {"LABELS"}});
  for (const CheckpointInfo& info : checkpoints) {
    table.Add({info.name, StepOf(info), HumanTime(info.commit_time),
               std::to_string(info.world_size), HumanBytes(info.logical_bytes),
               HumanBytes(info.stored_bytes), info.pinned ? "pinned" : "", HumanTags(info),
               HumanLabels(info.labels)});
  }
  return table.ToString();
}

// Those of a run, or else the one checkpoint of that name.
absl::StatusOr<std::vector<CheckpointInfo>> CheckpointsNamed(const std::string& name,
                                                             const Context& context) {
  ASSIGN_OR_RETURN(auto checkpoints, context.client().List(name, context.call()));
  if (!checkpoints.empty() || name.find('/') == std::string::npos) return checkpoints;
  absl::StatusOr<CheckpointInfo> one = context.client().Get(name, context.call());
  if (absl::IsNotFound(one.status())) return checkpoints;
  RETURN_IF_ERROR(one.status());
  return std::vector{*std::move(one)};
}

absl::StatusOr<std::string> NoCheckpointsText(const std::string& name, const Context& context) {
  ASSIGN_OR_RETURN(std::vector<RunInfo> runs, context.client().ListRuns(context.call()));
  std::erase_if(runs, [&](const RunInfo& run) { return !run.name.starts_with(name + "/"); });
  if (!runs.empty()) return RunsText(runs);
  return fmt::format("Run {} has no checkpoints. 'shardkeep ls' lists the runs.\n", Quote(name));
}

Outcome Ls(const Arguments& arguments, Context& context) {
  if (!arguments.Has("RUN")) {
    ASSIGN_OR_RETURN(const auto runs, context.client().ListRuns(context.call()));
    context.Print([&] { return Json::ArrayOf(runs, RunJson); }, [&] { return RunsText(runs); });
    return ExitCode::kOk;
  }
  const std::string name = arguments.Run("RUN");
  ASSIGN_OR_RETURN(const auto checkpoints, CheckpointsNamed(name, context));
  std::string text = CheckpointsText(checkpoints);
  if (checkpoints.empty() && !context.json()) {
    ASSIGN_OR_RETURN(text, NoCheckpointsText(name, context));
  }
  context.Print([&] { return Json::ArrayOf(checkpoints, CheckpointJson); }, [&] { return text; });
  return ExitCode::kOk;
}

}  // namespace

Command LsCommand() {
  return {.name = "ls",
          .summary = "List the runs, or one run's checkpoints",
          .parameters = {{.name = "RUN",
                          .help = "List this run's checkpoints, oldest first",
                          .suggest = Suggest::kRun}},
          .examples = {"ls", "ls llama", "ls llama --json | jq -r '.[-1].name'"},
          .run = Ls};
}

}  // namespace shardkeep::internal::cli
