#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

Outcome RunFollow(const Arguments& arguments, Context& context) {
  ASSIGN_OR_RETURN(const std::optional<absl::Duration> wait, arguments.Duration("--wait"));
  ASSIGN_OR_RETURN(const std::optional<int64_t> version, arguments.Integer("--after-version"));
  if (version.value_or(0) < 0) return InvalidArgument("--after-version cannot be negative");
  const FollowOptions options{.after = arguments.Text("--after"),
                              .after_version = version,
                              .newest = arguments.Has("--newest"),
                              .call = context.call()};
  ASSIGN_OR_RETURN(const std::unique_ptr<Follower> follower,
                   context.client().Follow(arguments.Run("RUN"), options));
  for (;;) {
    ASSIGN_OR_RETURN(const std::optional<CheckpointInfo> next,
                     follower->Next(wait.value_or(absl::InfiniteDuration()), context.call()));
    if (!next) return ExitCode::kOk;
    Write((context.json() ? Json(CheckpointJson(*next)).Compact() : Printable(next->name)) + "\n");
  }
}

}  // namespace

Command FollowCommand() {
  return {.name = "follow",
          .summary = "Print a run's latest checkpoint, and each new one as it is committed",
          .parameters = {{.name = "RUN",
                          .help = "It need not exist yet",
                          .arity = Arity::kRequired,
                          .suggest = Suggest::kRun},
                         {.name = "--after",
                          .value = "CHECKPOINT",
                          .help = "Begin after this RUN/NAME, and not at the latest",
                          .suggest = Suggest::kCheckpoint},
                         {.name = "--after-version",
                          .value = "N",
                          .help = "Begin after this version, as --json gives it; 0 for the first"},
                         {.name = "--newest", .help = "Skip those that are no longer the latest"},
                         {.name = "--wait",
                          .value = "DURATION",
                          .help = "End after this long without a new checkpoint"}},
          .examples = {"follow llama | while read -r name; do ./evaluate \"$name\"; done",
                       "follow llama --after llama/step-900 --wait 1h --json"},
          .run = RunFollow};
}

}  // namespace shardkeep::internal::cli
