#include <cstdio>

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/operations/collect.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

Outcome Gc(const Arguments& arguments, Context& context) {
  const bool dry_run = arguments.Has("--dry-run");
  const auto on_wait = [&](absl::Duration wait) {
    if (context.json()) return;
    fmt::print(stderr, "The server has just started. Waiting {} for interrupted jobs to return.\n",
               HumanDuration(absl::Ceil(wait, absl::Seconds(1))));
  };
  ASSIGN_OR_RETURN(const CollectResult result,
                   CollectWhenAllowed(context.client(), dry_run, context.call(), on_wait));
  context.Print(
      [&] {
        return Json::Object{{"freed_bytes", result.freed_bytes},
                            {"deleted_packs", result.deleted_packs},
                            {"moved_bytes", result.moved_bytes},
                            {"dry_run", dry_run}};
      },
      [&]() -> std::string {
        if (result.deleted_packs == 0) return "There is nothing to free.\n";
        return fmt::format("{} {} by removing {} and rewriting {}.{}\n",
                           dry_run ? "Would free" : "Freed", HumanBytes(result.freed_bytes),
                           Count(result.deleted_packs, "pack"), HumanBytes(result.moved_bytes),
                           DryRunNote(dry_run));
      });
  return ExitCode::kOk;
}

}  // namespace

Command GcCommand() {
  return {.name = "gc",
          .summary = "Reclaim the space of deleted checkpoints now",
          .parameters = {ServerParameter(), DryRunParameter()},
          .examples = {"gc --dry-run", "gc"},
          .run = Gc};
}

}  // namespace shardkeep::internal::cli
