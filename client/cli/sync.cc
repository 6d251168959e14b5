#include "client/copy/sync.h"
#include "absl/strings/ascii.h"
#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/progress_bar.h"
#include "client/operations/addresses.h"
#include "client/operations/cautions.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

Outcome RunSync(const Arguments& arguments, Context& context) {
  const Context& there = context.second();
  PrintWarning(
      AddressWarning(there.client(), arguments.Run("DESTINATION") + "/NAME", context.call()));
  ProgressBar bar;
  int64_t changes = 0;
  int64_t passed_over = 0;
  const auto report = [&](SyncChange change, const CheckpointInfo& info) {
    bar.Clear();
    if (change == SyncChange::kPassedOver && !context.json()) return void(++passed_over);
    ++changes;
    const bool is_copied = change == SyncChange::kCopied;
    if (context.json()) {
      const Json line =
          Json::Object{{"change", SyncChangeName(change)}, {"checkpoint", CheckpointJson(info)}};
      Write(line.Compact() + "\n");
    } else {
      const std::string name = Printable(there.Shown(info.name));
      Write(is_copied ? fmt::format("Copied {} ({}).\n", name, HumanBytes(info.logical_bytes))
                      : fmt::format("Updated {}.\n", name));
    }
    if (is_copied) PrintWarning(RewindWarning(info.name, info.rewound_from));
  };
  const SyncOptions options{.call = WithProgress(context.call(), bar.Callback(), 0),
                            .overwrite = arguments.Has("--overwrite"),
                            .compress = arguments.Has("--compress"),
                            .follow = arguments.Has("--follow"),
                            .on_change = report};
  RETURN_IF_ERROR(
      Admin(context.client())
          .Sync(arguments.Text("SOURCE"), there.client(), arguments.Text("DESTINATION"), options));
  bar.Clear();
  if (passed_over > 0) {
    Write(fmt::format("Passed over {}, as too old for the destination's retention rules.\n",
                      Count(passed_over, "checkpoint")));
  }
  if (changes + passed_over == 0 && !context.json()) Write("The destination is up to date.\n");
  return ExitCode::kOk;
}

// `side` is one of those that Command::has_sides names.
std::vector<Parameter> SideParameters(const std::string& side) {
  const std::string variable = "SHARDKEEP_" + absl::AsciiStrToUpper(side);
  return {{.name = fmt::format("--{}-token", side),
           .value = "TOKEN",
           .help = fmt::format("In place of --token, for the {}", side),
           .environment = variable + "_TOKEN"},
          {.name = fmt::format("--{}-ca-cert", side),
           .value = "FILE",
           .help = fmt::format("In place of --ca-cert, for the {}", side),
           .suggest = Suggest::kPath,
           .environment = variable + "_CA_CERT"}};
}

}  // namespace

Command SyncCommand() {
  Command sync{
      .name = "sync",
      .summary = "Give another server what it lacks of a run or a checkpoint",
      .parameters = {CheckpointParameter("SOURCE", "A run or a checkpoint, or its URL"),
                     SecondCheckpointParameter("DESTINATION", "The URL of the run to copy into",
                                               StoreUse::kMakes),
                     {.name = "--follow", .help = "Go on copying the run as it changes"},
                     {.name = "--overwrite",
                      .help = "Replace checkpoints that have the same name and other contents"},
                     {.name = "--compress", .help = "Send and store the copies compressed"}},
      .examples = {"sync shardkeep://a:7070/llama shardkeep://b:7070/llama --follow",
                   "sync llama/prod shardkeep://b:7070/llama"},
      .run = RunSync,
      .has_sides = true};
  for (const char* side : {"source", "destination"}) {
    for (Parameter& parameter : SideParameters(side))
      sync.parameters.push_back(std::move(parameter));
  }
  return sync;
}

}  // namespace shardkeep::internal::cli
