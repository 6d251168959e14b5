// The only file of the CLI that includes CLI11, which is slow to compile.
#include "client/cli/parse.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep::cli {
namespace {

constexpr char kExitCodes[] =
    "\nExit codes:\n"
    "  0 success        1 diff found differences   2 bad usage or input   3 not found\n"
    "  4 in conflict    5 server unreachable       6 access denied        7 damaged data\n"
    "  8 other failure  130 interrupted";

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
  std::string footer = "Examples:\n";
  for (const std::string& example : command.examples) footer += "  shardkeep " + example + "\n";
  app.footer(app.get_parent() == nullptr ? footer + kExitCodes : footer);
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
  if (command.run != nullptr) return Invocation{&command, std::move(arguments)};
  for (const Command& subcommand : command.subcommands) {
    const CLI::App& chosen = *app.get_subcommand(subcommand.name);
    if (chosen.parsed()) return Collect(subcommand, chosen, std::move(arguments));
  }
  return InvalidArgument("a command is required\n\n{}", app.help());
}

// Such as "shardkeep retention set": as far as parsing got.
std::string PathOf(const CLI::App& app) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  return chosen.empty() ? app.get_name() : app.get_name() + " " + PathOf(*chosen.front());
}

}  // namespace

absl::StatusOr<Invocation> Parse(const Command& root, std::vector<std::string> words) {
  CLI::App app(root.summary, root.name);
  app.fallthrough();  // Global options may follow the command.
  app.get_formatter()->column_width(34);
  app.set_version_flag("--version", "shardkeep " SHARDKEEP_VERSION);
  Declare(root, app);
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    return Invocation{.text = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return Invocation{.text = fmt::format("{}\n", version.what())};
  } catch (const CLI::ParseError& error) {
    return InvalidArgument("{}; see '{} --help'", Printable(error.what()), PathOf(app));
  }
  return Collect(root, app, {});
}

}  // namespace shardkeep::cli
