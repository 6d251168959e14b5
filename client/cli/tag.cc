#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

Outcome RunTag(const Arguments& arguments, Context& context) {
  const std::string tag = arguments.Text("TAG");
  ASSIGN_OR_RETURN(const CheckpointInfo info,
                   Admin(context.client()).Tag(arguments.Text("CHECKPOINT"), tag, context.call()));
  context.Print(
      [&] { return CheckpointJson(info); },
      [&] {
        return Printable(fmt::format("{}/{} is now {}.", RunOf(info.name), tag, info.name)) + "\n";
      });
  return ExitCode::kOk;
}

Outcome RunUntag(const Arguments& arguments, Context& context) {
  const std::string tag = arguments.Text("TAG");
  ASSIGN_OR_RETURN(const CheckpointInfo info, Admin(context.client()).Untag(tag, context.call()));
  context.Print(
      [&] { return CheckpointJson(info); },
      [&] { return Printable(fmt::format("Removed {}, which was {}.", tag, info.name)) + "\n"; });
  return ExitCode::kOk;
}

}  // namespace

Command TagCommand() {
  return {.name = "tag",
          .summary = "Make RUN/TAG mean a checkpoint, which is then kept",
          .parameters = {CheckpointParameter("CHECKPOINT", "RUN/NAME, RUN/TAG or RUN/latest"),
                         {.name = "TAG",
                          .help = "A name without a slash; it moves if the run has it already",
                          .arity = Arity::kRequired}},
          .examples = {"tag llama/step-900 prod"},
          .run = RunTag};
}

Command UntagCommand() {
  return {.name = "untag",
          .summary = "Remove a tag, but not its checkpoint",
          .parameters = {CheckpointParameter("TAG", "RUN/TAG")},
          .examples = {"untag llama/prod"},
          .run = RunUntag};
}

}  // namespace shardkeep::internal::cli
