#include "client/operations/diff.h"

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/progress_bar.h"
#include "client/cli/table.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

std::string DescribeTypes(const Difference& difference) {
  const std::string before = difference.before ? HumanType(*difference.before) : "";
  std::string after = difference.after ? HumanType(*difference.after) : "";
  if (before.empty() || before == after) return after;
  return after.empty() ? before : before + " -> " + after;
}

std::string ReportText(const DiffReport& report) {
  Table table({{"CHANGE"}, {"KEY"}, Right("RANK"), {"TYPE"}, Right("MAX DIFFERENCE")});
  std::map<Change, int64_t> counts;
  for (const Difference& d : report.differences) {
    ++counts[d.change];
    table.Add({std::string(ChangeName(d.change)), d.key, d.rank ? std::to_string(*d.rank) : "",
               DescribeTypes(d), d.max_difference ? fmt::format("{:.6g}", *d.max_difference) : ""});
  }
  std::string summary;
  for (const auto& [change, count] : counts) {
    summary += fmt::format("{} {}, ", count, ChangeName(change));
  }
  return fmt::format("{}From {} to {}: {}{} identical.\n{}", table.ToString(),
                     Printable(report.before), Printable(report.after), summary, report.identical,
                     HumanNotes(report.notes));
}

Outcome RunDiff(const Arguments& arguments, Context& context) {
  const DiffOptions options{arguments.List("--keys"), arguments.Has("--values"), context.call()};
  ProgressBar bar;
  ASSIGN_OR_RETURN(DiffReport report,
                   Diff(context.client(), arguments.Text("BEFORE"), context.second().client(),
                        arguments.Text("AFTER"), options, bar.Callback()));
  bar.Clear();
  report.before = context.Shown(report.before);
  report.after = context.second().Shown(report.after);
  context.Print([&] { return DiffJson(report); }, [&] { return ReportText(report); });
  return report.differences.empty() ? ExitCode::kOk : ExitCode::kDifferent;
}

}  // namespace

Command DiffCommand() {
  return {.name = "diff",
          .summary = "Compare two checkpoints, however each was sharded",
          .parameters = {CheckpointParameter("BEFORE", "RUN/NAME, RUN/TAG or RUN/latest"),
                         SecondCheckpointParameter("AFTER", "RUN/NAME, RUN/TAG or RUN/latest",
                                                   StoreUse::kExisting),
                         KeysParameter(),
                         {.name = "--values", .help = "Show each tensor's largest difference"}},
          .examples = {"diff llama/step-800 llama/step-900",
                       "diff base/v1 tuned/latest --keys 'model.*' --values"},
          .run = RunDiff};
}

}  // namespace shardkeep::internal::cli
