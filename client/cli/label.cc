#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

Outcome RunLabel(const Arguments& arguments, Context& context) {
  ASSIGN_OR_RETURN(const auto given, arguments.Labels("LABEL"));
  std::map<std::string, std::optional<std::string>> labels(given.begin(), given.end());
  for (const std::string& name : arguments.List("--remove")) labels.try_emplace(name);
  if (labels.empty()) return InvalidArgument("give a NAME=VALUE to set, or --remove NAME");
  ASSIGN_OR_RETURN(
      const CheckpointInfo info,
      Admin(context.client()).Label(arguments.Text("CHECKPOINT"), labels, context.call()));
  context.Print([&] { return CheckpointJson(info); },
                [&] {
                  const std::string text =
                      info.labels.empty() ? "no labels" : HumanLabels(info.labels);
                  return Printable(fmt::format("{} now has {}", info.name, text)) + "\n";
                });
  return ExitCode::kOk;
}

}  // namespace

Command LabelCommand() {
  return {.name = "label",
          .summary = "Change a checkpoint's labels, such as its score",
          .parameters = {CheckpointParameter("CHECKPOINT", "RUN/NAME, RUN/TAG or RUN/latest"),
                         {.name = "LABEL", .help = "NAME=VALUE", .arity = Arity::kRepeated},
                         {.name = "--remove",
                          .value = "NAME",
                          .help = "Remove this label; may be repeated",
                          .arity = Arity::kRepeated}},
          .examples = {"label llama/step-900 accuracy=0.71", "label llama/step-900 --remove draft"},
          .run = RunLabel};
}

}  // namespace shardkeep::internal::cli
