#include "client/formats/import.h"

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/progress_bar.h"
#include "client/cli/python.h"
#include "client/operations/addresses.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

absl::StatusOr<SaveOptions> SaveOptionsFrom(const Arguments& arguments, const Context& context) {
  SaveOptions options{.call = context.call(), .overwrite = arguments.Has("--overwrite")};
  ASSIGN_OR_RETURN(options.step, arguments.Integer("--step"));
  for (const std::string& label : arguments.List("--label")) {
    const size_t equals = label.find('=');
    if (equals == 0 || equals == std::string::npos) {
      return InvalidArgument("--label takes NAME=VALUE, not {}", Quote(label));
    }
    options.labels[label.substr(0, equals)] = label.substr(equals + 1);
  }
  return options;
}

absl::StatusOr<ImportReport> ImportInPython(const Arguments& arguments, const Context& context,
                                            Format format, const SaveOptions& options,
                                            const Progress& progress) {
  const std::string name = arguments.Text("CHECKPOINT");
  ASSIGN_OR_RETURN(const Json result,
                   CallPython(context, "import",
                              {{"path", PathJson(arguments.Text("PATH"))},
                               {"name", name},
                               {"overwrite", options.overwrite},
                               {"step", options.step},
                               {"labels", options.labels},
                               {"allow_pickle", arguments.Has("--allow-pickle")}},
                              progress));
  ASSIGN_OR_RETURN(CheckpointInfo info, context.client().Get(name, context.call()));
  return ImportReport{format, std::move(info), result["notes"].Texts()};
}

Json ReportJson(const ImportReport& report) {
  return Json::Object{{"format", FormatName(report.format)},
                      {"checkpoint", CheckpointJson(report.checkpoint)},
                      {"notes", Json::ArrayOf(report.notes)}};
}

std::string ReportText(const ImportReport& report) {
  const CheckpointInfo& info = report.checkpoint;
  return fmt::format("Imported {} from {}: {} in {}.\n{}", Printable(info.name),
                     FormatName(report.format), HumanBytes(info.logical_bytes),
                     Count(info.entries, "entry", "entries"), HumanNotes(report.notes));
}

Outcome RunImport(const Arguments& arguments, Context& context) {
  const std::string name = arguments.Text("CHECKPOINT");
  RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
  ASSIGN_OR_RETURN(const SaveOptions options, SaveOptionsFrom(arguments, context));
  ASSIGN_OR_RETURN(const Located located, Locate(arguments.Text("PATH")));
  const std::string warning = AddressWarning(context.client(), name, context.call());
  ProgressBar bar;
  ASSIGN_OR_RETURN(const ImportReport report,
                   IsLeftToPython(located.format)
                       ? ImportInPython(arguments, context, located.format, options, bar.Callback())
                       : Import(context.client(), located, name, options, bar.Callback()));
  bar.Clear();
  PrintWarning(warning);
  context.Print([&] { return ReportJson(report); }, [&] { return ReportText(report); });
  return ExitCode::kOk;
}

}  // namespace

Command ImportCommand() {
  return {
      .name = "import",
      .summary = "Make a checkpoint from safetensors, Hugging Face, torch.save, DCP or .npz files",
      .parameters = {{.name = "PATH",
                      .help = "A file or a folder; its format is recognised",
                      .arity = Arity::kRequired,
                      .suggest = Suggest::kPath},
                     CheckpointParameter("CHECKPOINT", "The RUN/NAME to make"),
                     {.name = "--overwrite", .help = "Replace a checkpoint of that name"},
                     {.name = "--step",
                      .value = "N",
                      .help = "The training step; the name's trailing digits by default"},
                     {.name = "--label",
                      .value = "NAME=VALUE",
                      .help = "Add a label; may be repeated",
                      .arity = Arity::kRepeated},
                     {.name = "--allow-pickle",
                      .help = "Unpickle anything, which runs any code in the files"}},
      .examples = {"import ./Llama-3.1-8B llama/base", "import model.safetensors llama/step-900",
                   "import outputs/step-900 llama/step-900 --label source=dcp"},
      .run = RunImport,
      .store = StoreUse::kMakes};
}

}  // namespace shardkeep::internal::cli
