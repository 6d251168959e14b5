#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/progress_bar.h"
#include "client/copy/copy.h"
#include "client/operations/addresses.h"
#include "client/operations/cautions.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

constexpr std::string_view kRetentionNote =
    "That run has retention rules. They take the copy for its latest checkpoint, and delete any "
    "other that they do not keep.\n";

// Whether the copy would replace a checkpoint, or the error that it would meet there.
absl::StatusOr<bool> WouldReplace(const std::string& name, bool overwrite, const Context& context) {
  RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
  const absl::StatusOr<CheckpointInfo> old = context.client().Get(name, context.call());
  if (absl::IsNotFound(old.status())) return false;
  RETURN_IF_ERROR(old.status());
  if (!overwrite && old->name == name) {
    return Error(absl::StatusCode::kAlreadyExists, "{} exists; --overwrite replaces it", name);
  }
  RETURN_IF_ERROR(CheckRemovable(name, *old));
  return true;
}

// What the copy's CheckpointInfo::rewound_from would be.
std::string WouldRewind(const CheckpointInfo& source, const std::string& name,
                        const Context& context) {
  const auto latest = context.client().Get(fmt::format("{}/latest", RunOf(name)), context.call());
  const bool rewinds =
      latest.ok() && latest->name != name && source.step && source.step < latest->step;
  return rewinds ? latest->name : "";
}

Outcome Cp(const Arguments& arguments, Context& context) {
  const Context& there = context.second();
  const bool overwrite = arguments.Has("--overwrite");
  const bool dry_run = arguments.Has("--dry-run");
  ASSIGN_OR_RETURN(const CheckpointInfo source,
                   context.client().Get(arguments.Text("SOURCE"), context.call()));
  std::string destination = arguments.Text("DESTINATION");
  if (destination.ends_with('/')) destination += source.name.substr(source.name.rfind('/') + 1);
  ASSIGN_OR_RETURN(const bool replaces, WouldReplace(destination, overwrite, there));
  const std::string run = destination.substr(0, destination.rfind('/'));
  ASSIGN_OR_RETURN(const Retention rules, Admin(there.client()).GetRetention(run, context.call()));
  const bool trims = rules != Retention();
  const std::string warning = AddressWarning(there.client(), destination, context.call());
  const std::string rewound_from = WouldRewind(source, destination, there);
  PrintWarning(RewindWarning(destination, rewound_from));
  if (!dry_run) {
    ProgressBar bar;
    const CopyOptions options{WithProgress(context.call(), bar.Callback(), source.logical_bytes),
                              overwrite};
    const absl::StatusOr<CheckpointInfo> copy =
        &there == &context
            ? Copy(context.client(), source.name, destination, options)
            : CopyBetween(context.client(), source.name, there.client(), destination, options);
    RETURN_IF_ERROR(copy.status());
  }
  PrintWarning(warning);
  context.Print(
      [&] {
        return Json::Object{{"source", context.Shown(source.name)},
                            {"destination", there.Shown(destination)},
                            {"replaced", replaces},
                            {"retention_applies", trims},
                            {"dry_run", dry_run}};
      },
      [&] {
        return fmt::format("{} {} ({}) {} {}.{}\n{}", dry_run ? "Would copy" : "Copied",
                           Printable(context.Shown(source.name)), HumanBytes(source.logical_bytes),
                           replaces ? "over" : "to", Printable(there.Shown(destination)),
                           DryRunNote(dry_run), trims ? kRetentionNote : "");
      });
  return ExitCode::kOk;
}

}  // namespace

Command CpCommand() {
  return {.name = "cp",
          .summary = "Copy a checkpoint, instantly within a project",
          .parameters = {CheckpointParameter("SOURCE", "RUN/NAME, RUN/TAG or RUN/latest"),
                         SecondCheckpointParameter("DESTINATION",
                                                   "The RUN/NAME to make, or RUN/ to keep the name",
                                                   StoreUse::kMakes),
                         {.name = "--overwrite", .help = "Replace a checkpoint of that name"},
                         DryRunParameter()},
          .examples = {"cp llama/latest llama/releases/v1", "cp llama/step-900 archive/llama/",
                       "cp llama/latest shardkeep://vault.internal:7070/llama/"},
          .run = Cp};
}

}  // namespace shardkeep::internal::cli
