#include "client/formats/export/export.h"

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/progress_bar.h"
#include "client/cli/python.h"
#include "client/cli/table.h"
#include "common/cast.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

absl::StatusOr<ExportOptions> ExportOptionsFrom(const Arguments& arguments,
                                                const Context& context) {
  ExportOptions options{.select = {arguments.List("--keys"), arguments.Text("--strip-prefix")},
                        .index = arguments.Text("--index"),
                        .sharded = arguments.Has("--sharded"),
                        .model_only = arguments.Has("--model-only"),
                        .drop_tied = arguments.Has("--drop-tied"),
                        .force = arguments.Has("--force"),
                        .call = context.call()};
  ASSIGN_OR_RETURN(options.format, arguments.Has("--format")
                                       ? ParseFormat(arguments.Text("--format"))
                                       : FormatForName(arguments.Text("PATH")));
  if (arguments.Has("--dtype")) {
    ASSIGN_OR_RETURN(options.select.dtype, ParseCastTarget(arguments.Text("--dtype")));
  }
  if (arguments.Has("--max-shard-size")) {
    ASSIGN_OR_RETURN(options.max_shard_bytes, ParseByteSize(arguments.Text("--max-shard-size")));
  }
  RETURN_IF_ERROR(ValidateExportOptions(options));
  return options;
}

absl::StatusOr<ExportReport> ExportInPython(const Arguments& arguments, const Context& context,
                                            const ExportOptions& options,
                                            const Progress& progress) {
  const SelectOptions& select = options.select;
  // Fails sooner than PyTorch can be imported.
  ASSIGN_OR_RETURN(const CheckpointInfo info,
                   context.client().Get(arguments.Text("CHECKPOINT"), context.call()));
  ASSIGN_OR_RETURN(const Json result,
                   CallPython(context, "export",
                              {{"name", info.name},
                               {"path", PathJson(arguments.Text("PATH"))},
                               {"format", FormatName(options.format)},
                               {"keys", select.keys.empty() ? Json() : Json::ArrayOf(select.keys)},
                               {"strip_prefix", select.strip_prefix},
                               {"dtype", select.dtype ? DTypeName(*select.dtype) : Json()},
                               {"force", options.force},
                               {"allow_pickle", arguments.Has("--allow-pickle")}},
                              progress));
  ExportReport report{info.name, result["files"].Texts(), 0, {}, result["notes"].Texts()};
  if (const int64_t* bytes = result["bytes"].integer()) report.bytes = *bytes;
  for (const auto& [key, reason] : MetadataFromJson(result["left_out"]).value_or(Metadata())) {
    report.left_out.push_back({key, reason});
  }
  return report;
}

Json ReportJson(const ExportReport& report, Format format) {
  Json::Object left_out;
  for (const LeftOut& item : report.left_out) left_out.emplace_back(item.key, item.reason);
  return Json::Object{
      {"checkpoint", report.checkpoint},      {"format", FormatName(format)},
      {"files", Json::ArrayOf(report.files)}, {"bytes", report.bytes},
      {"left_out", std::move(left_out)},      {"notes", Json::ArrayOf(report.notes)}};
}

std::string ReportText(const ExportReport& report, std::string_view path) {
  Table left_out({{"LEFT OUT"}, {"REASON"}});
  for (const LeftOut& item : report.left_out) left_out.Add({item.key, item.reason});
  return fmt::format("Exported {} to {}: {} in {}.\n{}{}", Printable(report.checkpoint),
                     Printable(path), HumanBytes(report.bytes),
                     Count(std::ssize(report.files), "file"), HumanNotes(report.notes),
                     left_out.ToString());
}

Outcome RunExport(const Arguments& arguments, Context& context) {
  const std::string name = arguments.Text("CHECKPOINT");
  const std::string path = arguments.Text("PATH");
  ASSIGN_OR_RETURN(const ExportOptions options, ExportOptionsFrom(arguments, context));
  ProgressBar bar;
  ASSIGN_OR_RETURN(const std::optional<ExportReport> done,
                   Export(context.client(), name, path, options, bar.Callback()));
  ASSIGN_OR_RETURN(const ExportReport report,
                   done ? *done : ExportInPython(arguments, context, options, bar.Callback()));
  bar.Clear();
  context.Print([&] { return ReportJson(report, options.format); },
                [&] { return ReportText(report, path); });
  return ExitCode::kOk;
}

}  // namespace

Command ExportCommand() {
  return {
      .name = "export",
      .summary = "Write a checkpoint as safetensors, Hugging Face, torch.save or DCP files",
      .parameters =
          {CheckpointParameter("CHECKPOINT", "RUN/NAME, RUN/TAG or RUN/latest"),
           {.name = "PATH",
            .help = "A file for safetensors and torch, a folder for the others",
            .arity = Arity::kRequired,
            .suggest = Suggest::kPath},
           {.name = "--format",
            .value = "FORMAT",
            .help = "Needed unless PATH ends in .safetensors, .pt, .pth or .bin",
            .choices = {"safetensors", "hf", "torch", "dcp", "files"}},
           KeysParameter(),
           {.name = "--strip-prefix", .value = "TEXT", .help = "Remove this from the keys' start"},
           {.name = "--dtype",
            .value = "DTYPE",
            .help = "Convert unquantized floats to bf16, fp16, fp32 or fp64"},
           {.name = "--model-only",
            .help = "hf: find the model, and leave out the optimizer and the like"},
           {.name = "--max-shard-size",
            .value = "SIZE",
            .help = "hf: the most tensor bytes in a file; 5GB by default"},
           {.name = "--index",
            .value = "FILE",
            .help = "hf: put each key in the file that this index gives it",
            .suggest = Suggest::kPath},
           {.name = "--sharded", .help = "hf: write DCP's per-rank files, without consolidating"},
           {.name = "--drop-tied", .help = "safetensors, hf: write only the first of tied tensors"},
           {.name = "--allow-pickle", .help = "torch, dcp: unpickle any value, running its code"},
           {.name = "--force", .help = "Replace an earlier export at PATH"}},
      .examples = {"export llama/latest ./llama --format hf --model-only --dtype bf16",
                   "export llama/step-900 weights.safetensors",
                   "export llama/step-900 ./step-900 --format dcp",
                   "export llama/global_step900 ./global_step900 --format files"},
      .run = RunExport};
}

}  // namespace shardkeep::internal::cli
