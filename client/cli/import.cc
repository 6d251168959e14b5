#include "client/formats/import/import.h"

#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/progress_bar.h"
#include "client/cli/python.h"
#include "client/formats/import/series.h"
#include "client/operations/addresses.h"
#include "client/operations/cautions.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

// One path, and the checkpoint to make of it.
struct ImportTask {
  Path path;
  std::string name;
  std::optional<int64_t> step;
};

absl::StatusOr<ImportOptions> ImportOptionsFrom(const Arguments& arguments,
                                                const Context& context) {
  SaveOptions save{.call = context.call(), .overwrite = arguments.Has("--overwrite")};
  ASSIGN_OR_RETURN(save.step, arguments.Integer("--step"));
  ASSIGN_OR_RETURN(save.labels, arguments.Labels("--label"));
  return ImportOptions{std::move(save), arguments.Text("--add-prefix")};
}

absl::StatusOr<ImportReport> ImportInPython(const Arguments& arguments, const Context& context,
                                            const ImportTask& task, Format format,
                                            const ImportOptions& options,
                                            const Progress& progress) {
  ASSIGN_OR_RETURN(const Json result,
                   CallPython(context, "import",
                              {{"path", PathJson(task.path.native())},
                               {"name", task.name},
                               {"overwrite", options.save.overwrite},
                               {"step", options.save.step},
                               {"labels", options.save.labels},
                               {"add_prefix", options.add_prefix},
                               {"allow_pickle", arguments.Has("--allow-pickle")}},
                              progress));
  ASSIGN_OR_RETURN(CheckpointInfo info, context.client().Get(task.name, context.call()));
  return ImportReport{format, std::move(info), result["notes"].Texts()};
}

absl::StatusOr<ImportReport> ImportOne(const Arguments& arguments, const Context& context,
                                       const ImportTask& task, ImportOptions options) {
  options.save.step = task.step;
  ASSIGN_OR_RETURN(const Survey survey, SurveyPath(task.path, arguments.Has("--format")));
  const std::string warning = AddressWarning(context.client(), task.name, context.call());
  ProgressBar bar;
  ASSIGN_OR_RETURN(
      ImportReport report,
      survey.NeedsPython()
          ? ImportInPython(arguments, context, task, survey.format, options, bar.Callback())
          : Import(context.client(), survey, task.name, options, bar.Callback()));
  bar.Clear();
  PrintWarning(warning);
  return report;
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

// As when the run is forgotten, and the last path of a glob takes its place.
bool LooksLikeAnotherPath(const std::string& run, const Path& last_path) {
  return IsPresent(run) && Path(run).parent_path() == last_path.parent_path() &&
         InStepOrder({&run, 1}).ok();
}

// Finds whatever can be found wrong before the first import, which may take hours, is begun.
absl::StatusOr<std::vector<ImportTask>> PlanSeries(const Arguments& arguments,
                                                   const Context& context) {
  if (arguments.Has("--step")) {
    return InvalidArgument("--step is for one RUN/NAME; in a run, the paths give the steps");
  }
  const std::string run = arguments.Run("CHECKPOINT");
  if (LooksLikeAnotherPath(run, WithoutSlash(arguments.Text("PATH")))) {
    return InvalidArgument("{} is a path; after the paths, give the run to import them into",
                           Quote(run));
  }
  RETURN_IF_ERROR(ValidateRun(run));
  ASSIGN_OR_RETURN(const std::vector<SeriesMember> series, InStepOrder(arguments.List("PATH")));
  std::vector<ImportTask> tasks;
  for (const auto& [path, name, step] : series) {
    tasks.push_back({path, fmt::format("{}/{}", run, name), step});
    RETURN_IF_ERROR(CheckpointName::ParseExact(tasks.back().name).status());
    RETURN_IF_ERROR(SurveyPath(path, arguments.Has("--format")).status());
  }

  ASSIGN_OR_RETURN(const auto existing, context.client().List(run, context.call()));
  std::vector<std::string> taken;
  for (const CheckpointInfo& info : existing) {
    if (std::ranges::count(tasks, info.name, &ImportTask::name) > 0) taken.push_back(info.name);
  }
  if (!taken.empty() && !arguments.Has("--overwrite")) {
    return Error(absl::StatusCode::kAlreadyExists,
                 "the run already has {}; leave out those paths, or pass --overwrite",
                 QuoteSome(taken));
  }
  if (!existing.empty() && existing.back().step > tasks.back().step) {
    PrintWarning(fmt::format("{}/latest will go back from step {} to step {}", Printable(run),
                             existing.back().step.value_or(0), series.back().step));
  }
  return tasks;
}

// Stops at the first failure, so that the run's commits stay in step order when it is taken up.
Outcome ImportSeries(const Arguments& arguments, Context& context, const ImportOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<ImportTask> tasks, PlanSeries(arguments, context));
  Json::Array reports;
  for (const ImportTask& task : tasks) {
    const absl::StatusOr<ImportReport> report = ImportOne(arguments, context, task, options);
    if (!report.ok()) {
      return Annotate(report.status(), fmt::format("stopped at {}, after {} of {}", task.name,
                                                   reports.size(), tasks.size()));
    }
    reports.push_back(ReportJson(*report));
    if (!context.json()) Write(ReportText(*report));
  }
  context.Print([&]() -> Json { return Json::Object{{"imports", reports}}; }, [] { return ""; });
  return ExitCode::kOk;
}

Outcome RunImport(const Arguments& arguments, Context& context) {
  const std::string name = arguments.Text("CHECKPOINT");
  ASSIGN_OR_RETURN(const ImportOptions options, ImportOptionsFrom(arguments, context));
  if (arguments.List("PATH").size() > 1 || name.ends_with('/')) {
    return ImportSeries(arguments, context, options);
  }
  RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
  const ImportTask task{arguments.Text("PATH"), name, options.save.step};
  ASSIGN_OR_RETURN(const ImportReport report, ImportOne(arguments, context, task, options));
  PrintWarning(RewindWarning(report.checkpoint.name, report.checkpoint.rewound_from));
  context.Print([&] { return ReportJson(report); }, [&] { return ReportText(report); });
  return ExitCode::kOk;
}

}  // namespace

Command ImportCommand() {
  return {
      .name = "import",
      .summary = "Make a checkpoint from safetensors, Hugging Face, torch.save, DCP or .npz files",
      .parameters = {{.name = "PATH",
                      .help = "A file or a folder, whose format is recognised; or several",
                      .arity = Arity::kOneOrMore,
                      .suggest = Suggest::kPath},
                     CheckpointParameter(
                         "CHECKPOINT",
                         "The RUN/NAME to make; or RUN/, to name each after its path"),
                     {.name = "--format",
                      .value = "FORMAT",
                      .help = "Store every file as it is, without reading any weights",
                      .choices = {"files"}},
                     {.name = "--add-prefix", .value = "TEXT", .help = "Put this before every key"},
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
                   "import outputs/step-900 llama/step-900 --label source=dcp",
                   "import outputs/checkpoint-* llama/ --add-prefix model.",
                   "import outputs/global_step900 llama/step-900 --format files"},
      .run = RunImport,
      .store = StoreUse::kMakes};
}

}  // namespace shardkeep::internal::cli
