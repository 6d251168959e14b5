#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

template <bool kPinned>
Outcome SetPinned(const Arguments& arguments, Context& context) {
  ASSIGN_OR_RETURN(
      const CheckpointInfo info,
      Admin(context.client()).SetPinned(arguments.Text("CHECKPOINT"), kPinned, context.call()));
  context.Print([&] { return CheckpointJson(info); },
                [&] {
                  return fmt::format("{} {}.\n", kPinned ? "Pinned" : "Unpinned",
                                     Printable(info.name));
                });
  return ExitCode::kOk;
}

}  // namespace

Command PinCommand() {
  return {.name = "pin",
          .summary = "Protect a checkpoint from rm, overwriting and retention",
          .parameters = {CheckpointParameter("CHECKPOINT", "RUN/NAME, RUN/TAG or RUN/latest")},
          .examples = {"pin llama/step-900"},
          .run = SetPinned<true>};
}

Command UnpinCommand() {
  return {.name = "unpin",
          .summary = "End that protection",
          .parameters = {CheckpointParameter("CHECKPOINT", "RUN/NAME, RUN/TAG or RUN/latest")},
          .examples = {"unpin llama/step-900"},
          .run = SetPinned<false>};
}

}  // namespace shardkeep::internal::cli
