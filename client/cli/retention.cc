#include <limits>

#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

// Exact, in the form that --keep-within takes.
std::string DescribeAge(absl::Duration age) {
  if (age % absl::Hours(24) != absl::ZeroDuration()) return absl::FormatDuration(age);
  return fmt::format("{}d", age / absl::Hours(24));
}

std::vector<std::string> Rules(const Retention& policy) {
  std::vector<std::string> rules;
  if (policy.keep_last > 0) rules.push_back(fmt::format("the last {}", policy.keep_last));
  if (policy.keep_every_steps > 0) {
    rules.push_back(fmt::format("steps that are multiples of {}", policy.keep_every_steps));
  }
  if (policy.keep_best > 0) {
    rules.push_back(fmt::format("the {} with the {} {}", policy.keep_best,
                                policy.best_is_highest ? "highest" : "lowest",
                                Quote(policy.best_label)));
  }
  if (policy.keep_unscored)
    rules.push_back(fmt::format("those with no {} yet", Quote(policy.best_label)));
  if (policy.keep_within > absl::ZeroDuration()) {
    rules.push_back("those younger than " + DescribeAge(policy.keep_within));
  }
  return rules;
}

std::string PolicyText(std::string_view run, std::string_view verb, const Retention& policy) {
  const std::vector<std::string> rules = Rules(policy);
  if (rules.empty()) return fmt::format("{} {} every checkpoint.\n", Printable(run), verb);
  return fmt::format("{} {} its latest checkpoint, pinned and tagged ones, and:\n  {}\n",
                     Printable(run), verb, absl::StrJoin(rules, "\n  "));
}

// 0 if not given. Typing 0 is refused, because it reads as "keep none" and would mean "no rule".
absl::StatusOr<int> RuleCount(const Arguments& arguments, const std::string& name) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> count, arguments.Integer(name));
  if (!count) return 0;
  if (*count > 0 && std::in_range<int>(*count)) return static_cast<int>(*count);
  return InvalidArgument("{} takes a number from 1 to {}", name, std::numeric_limits<int>::max());
}

absl::StatusOr<Retention> PolicyFrom(const Arguments& arguments) {
  Retention policy{.best_label = arguments.Text("--by"),
                   .best_is_highest = arguments.Has("--highest"),
                   .keep_unscored = arguments.Has("--keep-unscored")};
  ASSIGN_OR_RETURN(policy.keep_last, RuleCount(arguments, "--keep-last"));
  ASSIGN_OR_RETURN(policy.keep_every_steps, RuleCount(arguments, "--keep-every"));
  ASSIGN_OR_RETURN(policy.keep_best, RuleCount(arguments, "--keep-best"));
  // A bare 7 would keep seven seconds' worth for someone who meant days.
  const std::string age = arguments.Text("--keep-within");
  if (!age.empty() && age.find_first_of("smhd") == std::string::npos) {
    return InvalidArgument("--keep-within needs a unit, as in 12h or 7d");
  }
  ASSIGN_OR_RETURN(const auto within, arguments.Duration("--keep-within"));
  policy.keep_within = absl::Ceil(within.value_or(absl::ZeroDuration()), absl::Seconds(1));

  if (policy.keep_best > 0 ? policy.best_label.empty()
                           : arguments.Has("--by") || policy.best_is_highest) {
    return InvalidArgument("--keep-best and --by go together, and --highest needs both");
  }
  if (policy.keep_unscored && policy.keep_best == 0) {
    return InvalidArgument("--keep-unscored needs --keep-best and --by");
  }
  if (Rules(policy).empty() != arguments.Has("--keep-all")) {
    return InvalidArgument("give either rules, such as --keep-last 3, or --keep-all");
  }
  return policy;
}

std::string ResultText(const RetentionResult& result, bool dry_run) {
  std::string names;
  for (const std::string& name : result.deleted_names) names += "  " + Printable(name) + "\n";
  const int64_t more = result.deleted - std::ssize(result.deleted_names);
  if (more > 0) names += fmt::format("  and {} more\n", more);
  return fmt::format("{} {} ({}), keeping {}.{}\n{}", dry_run ? "Would delete" : "Deleted",
                     Count(result.deleted, "checkpoint"), HumanBytes(result.deleted_bytes),
                     result.kept, DryRunNote(dry_run), names);
}

Outcome Set(const Arguments& arguments, Context& context) {
  const std::string run = arguments.Run("RUN");
  const bool dry_run = arguments.Has("--dry-run");
  ASSIGN_OR_RETURN(const Retention policy, PolicyFrom(arguments));
  ASSIGN_OR_RETURN(const RetentionResult result,
                   Admin(context.client()).SetRetention(run, policy, dry_run, context.call()));
  context.Print(
      [&] {
        return Json::Object{{"retention", RetentionJson(policy)},
                            {"deleted_names", Json::ArrayOf(result.deleted_names)},
                            {"deleted", result.deleted},
                            {"deleted_bytes", result.deleted_bytes},
                            {"kept", result.kept},
                            {"dry_run", dry_run}};
      },
      [&] {
        return PolicyText(run, dry_run ? "would keep" : "keeps", policy) +
               ResultText(result, dry_run);
      });
  return ExitCode::kOk;
}

Outcome Show(const Arguments& arguments, Context& context) {
  const std::string run = arguments.Run("RUN");
  ASSIGN_OR_RETURN(const Retention policy,
                   Admin(context.client()).GetRetention(run, context.call()));
  context.Print([&] { return RetentionJson(policy); },
                [&] { return PolicyText(run, "keeps", policy); });
  return ExitCode::kOk;
}

}  // namespace

Command RetentionCommand() {
  const Parameter run = {.name = "RUN",
                         .help = "It need not exist yet",
                         .arity = Arity::kRequired,
                         .suggest = Suggest::kRun};
  const Command set = {
      .name = "set",
      .summary = "Replace a run's rules, and delete what none of them keeps",
      .parameters =
          {run,
           {.name = "--keep-last", .value = "N", .help = "The last N, in commit order"},
           {.name = "--keep-every", .value = "N", .help = "Those whose step is a multiple of N"},
           {.name = "--keep-best", .value = "N", .help = "The N with the lowest number in a label"},
           {.name = "--by", .value = "LABEL", .help = "The label for --keep-best"},
           {.name = "--highest", .help = "The highest number is the best"},
           {.name = "--keep-unscored", .help = "Those that do not have that label yet"},
           {.name = "--keep-within", .value = "DURATION", .help = "Those younger than this"},
           {.name = "--keep-all", .help = "Remove the rules"},
           DryRunParameter()},
      .examples = {"retention set llama --keep-last 3 --keep-every 1000 --dry-run",
                   "retention set llama --keep-best 2 --by accuracy --highest --keep-within 2d"},
      .run = Set};
  const Command show = {.name = "show",
                        .summary = "Show a run's rules",
                        .parameters = {run},
                        .examples = {"retention show llama"},
                        .run = Show};
  return {.name = "retention",
          .summary = "Choose which of a run's checkpoints the server keeps",
          .examples = {set.examples.front(), show.examples.front()},
          .subcommands = {set, show}};
}

}  // namespace shardkeep::internal::cli
