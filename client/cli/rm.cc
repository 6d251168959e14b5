#include <set>

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/operations/cautions.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

absl::StatusOr<std::vector<CheckpointInfo>> Find(const std::string& name, bool is_run,
                                                 const Context& context) {
  if (is_run) {
    ASSIGN_OR_RETURN(auto checkpoints, context.client().List(WithoutSlash(name), context.call()));
    if (checkpoints.empty()) return NotFound("run {} has no checkpoints", Quote(name));
    return checkpoints;
  }
  if (name.find('/') == std::string::npos || name.ends_with('/')) {
    return InvalidArgument("{} is not RUN/NAME; --run deletes a whole run", Quote(name));
  }
  RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
  ASSIGN_OR_RETURN(CheckpointInfo info, context.client().Get(name, context.call()));
  RETURN_IF_ERROR(CheckRemovable(name, info));
  return std::vector{std::move(info)};
}

// Looks at every name first, so that one mistyped or pinned name deletes nothing.
absl::StatusOr<std::vector<CheckpointInfo>> Plan(const Arguments& arguments,
                                                 const Context& context) {
  std::vector<CheckpointInfo> doomed;
  std::set<std::string> seen;
  for (const std::string& name : arguments.List("NAME")) {
    ASSIGN_OR_RETURN(auto found, Find(name, arguments.Has("--run"), context));
    for (CheckpointInfo& info : found) {
      RETURN_IF_ERROR(CheckRemovable(info.name, info));
      if (seen.insert(info.name).second) doomed.push_back(std::move(info));
    }
  }
  return doomed;
}

std::string Summary(std::span<const CheckpointInfo> doomed, bool dry_run) {
  std::string text;
  int64_t bytes = 0;
  for (const CheckpointInfo& info : doomed) {
    text += Printable(info.name) + "\n";
    bytes += info.logical_bytes;
  }
  return fmt::format("{}{} {} ({}).{}\n", text, dry_run ? "Would delete" : "Deleted",
                     Count(std::ssize(doomed), "checkpoint"), HumanBytes(bytes),
                     DryRunNote(dry_run));
}

Outcome Rm(const Arguments& arguments, Context& context) {
  const bool dry_run = arguments.Has("--dry-run");
  ASSIGN_OR_RETURN(const auto doomed, Plan(arguments, context));
  for (size_t i = 0; i < doomed.size() && !dry_run; ++i) {
    const absl::Status status = context.client().Delete(doomed[i].name, context.call());
    if (status.ok()) continue;
    return i == 0 ? status : Annotate(status, "stopped after deleting " + doomed[i - 1].name);
  }
  context.Print(
      [&] {
        return Json::Object{{"deleted", Json::ArrayOf(doomed, CheckpointJson)},
                            {"dry_run", dry_run}};
      },
      [&] { return Summary(doomed, dry_run); });
  return ExitCode::kOk;
}

}  // namespace

Command RmCommand() {
  return {
      .name = "rm",
      .summary = "Delete checkpoints",
      .parameters = {CheckpointParameter("NAME", "RUN/NAME", Arity::kOneOrMore),
                     {.name = "--run", .help = "The names are runs: delete all their checkpoints"},
                     DryRunParameter()},
      .examples = {"rm llama/step-100 llama/step-200", "rm --run llama --dry-run"},
      .run = Rm};
}

}  // namespace shardkeep::internal::cli
