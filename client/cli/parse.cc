// The only file of the CLI that includes CLI11, which is slow to compile.
#include "client/cli/parse.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

constexpr char kExitCodes[] =
    "\nExit codes:\n"
    "  0 success        1 diff found differences   2 bad usage or input   3 not found\n"
    "  4 in conflict    5 server unreachable       6 access denied        7 damaged data\n"
    "  8 other failure  130 interrupted";

constexpr char kSeeGlobalOptions[] = "\n'shardkeep --help' lists --server, --json and the like.";

// The positional that takes the last word, after one that repeats, as in "PATH... CHECKPOINT".
const Parameter* TrailingPositional(const Command& command) {
  const auto& parameters = command.parameters;
  const auto many = std::ranges::adjacent_find(parameters, [](const auto& a, const auto& b) {
    return a.repeats() && !a.is_option() && !b.is_option();
  });
  return many == parameters.end() ? nullptr : &*std::next(many);
}

// CLI11 gives every word to the positional that repeats.
absl::Status TakeTrailingWord(const Command& command, Arguments& arguments) {
  const Parameter* last = TrailingPositional(command);
  if (last == nullptr) return absl::OkStatus();
  const std::string& many = std::prev(last)->name;
  std::vector<std::string> words = arguments.List(many);
  if (words.size() < 2) {
    return InvalidArgument("{} is required; see 'shardkeep {} --help'", last->name, command.name);
  }
  arguments.Set(last->name, {words.back()});
  words.pop_back();
  arguments.Set(many, std::move(words));
  return absl::OkStatus();
}

void Declare(const Parameter& parameter, CLI::App& app) {
  if (parameter.is_flag()) {
    app.add_flag(parameter.name, parameter.help)->disable_flag_override();
    return;
  }
  CLI::Option* option = app.add_option(parameter.name, CLI::callback_t(), parameter.help);
  option->type_name(parameter.value)->envname(parameter.environment);
  option->required(parameter.arity == Arity::kRequired || parameter.arity == Arity::kOneOrMore);
  if (parameter.repeats()) option->take_all();
  // A repeated option takes one word each time, so that it cannot swallow a positional.
  if (parameter.repeats() && !parameter.is_option()) option->expected(1, -1)->allow_extra_args();
  if (!parameter.choices.empty()) option->check(CLI::IsMember(parameter.choices));
}

void Declare(const Command& command, CLI::App& app) {
  for (const Parameter& parameter : command.parameters) Declare(parameter, app);
  if (const Parameter* last = TrailingPositional(command)) {
    app.get_option(last->name)->required(false);
  }
  std::string footer = "Examples:\n";
  for (const std::string& example : command.examples) footer += "  shardkeep " + example + "\n";
  app.footer(app.get_parent() == nullptr ? footer + kExitCodes : footer + kSeeGlobalOptions);
  app.require_subcommand(0, 1);
  for (const Command& subcommand : command.subcommands) {
    Declare(subcommand, *app.add_subcommand(subcommand.name, subcommand.summary));
  }
}

absl::StatusOr<Invocation> Collect(const Command& command, const CLI::App& app,
                                   Arguments arguments) {
  for (const Parameter& parameter : command.parameters) {
    arguments.Set(parameter.name, app.get_option(parameter.name)->results());
  }
  RETURN_IF_ERROR(TakeTrailingWord(command, arguments));
  if (command.run != nullptr) return Invocation{&command, std::move(arguments)};
  for (const Command& subcommand : command.subcommands) {
    const CLI::App& chosen = *app.get_subcommand(subcommand.name);
    if (chosen.parsed()) return Collect(subcommand, chosen, std::move(arguments));
  }
  std::string help = app.help(app.get_parent() == nullptr ? "" : "shardkeep");
  absl::StripTrailingAsciiWhitespace(&help);
  return InvalidArgument("a command is required\n\n{}", help);
}

// `path` is such as "shardkeep retention", and leads to `command`.
absl::Status UsageError(const Command& command, const CLI::App& app, const std::string& path,
                        std::string_view problem) {
  std::string names;
  for (const Command& subcommand : command.subcommands) {
    const CLI::App& chosen = *app.get_subcommand(subcommand.name);
    if (chosen.parsed())
      return UsageError(subcommand, chosen, path + " " + subcommand.name, problem);
    names += (names.empty() ? "" : ", ") + subcommand.name;
  }
  const CLI::App* root = &app;  // Words that no command takes fall through to it.
  while (root->get_parent() != nullptr) root = root->get_parent();
  const std::vector<std::string> unknown = root->remaining();
  if (!names.empty() && !unknown.empty() && !unknown.front().starts_with('-')) {
    return InvalidArgument("'{}' has no command {}; choose from {}", path, Quote(unknown.front()),
                           names);
  }
  return InvalidArgument("{}; see '{} --help'", Printable(problem), path);
}

}  // namespace

absl::StatusOr<Invocation> Parse(const Command& root, std::vector<std::string> words) {
  CLI::App app(root.summary, root.name);
  app.fallthrough();  // Global options may follow the command.
  app.get_formatter()->column_width(34);
  app.set_version_flag("--version", "shardkeep " SHARDKEEP_VERSION);
  Declare(root, app);
  if (!words.empty() && words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    return Invocation{.text = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return Invocation{.text = fmt::format("{}\n", version.what())};
  } catch (const CLI::ParseError& error) {
    return UsageError(root, app, root.name, error.what());
  }
  return Collect(root, app, {});
}

}  // namespace shardkeep::internal::cli
