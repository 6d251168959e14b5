#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/parse.h"
#include "client/cli/urls.h"
#include "common/status.h"

namespace shardkeep::internal::cli {
namespace {

// The arguments with which to reach one of a command's two servers.
Arguments ForSide(const Command& command, Arguments arguments, std::string_view side) {
  if (!command.has_sides) return arguments;
  for (const std::string_view option : {"token", "ca-cert"}) {
    const std::string own = fmt::format("--{}-{}", side, option);
    if (arguments.Has(own)) arguments.Set(fmt::format("--{}", option), arguments.List(own));
  }
  return arguments;
}

Outcome Run(const std::string& program, const std::vector<std::string>& words) {
  const Command root = RootCommand();
  ASSIGN_OR_RETURN(Invocation invocation, Parse(root, words));
  if (invocation.command == nullptr) {
    Write(invocation.text);
    return ExitCode::kOk;
  }
  const Command& command = *invocation.command;
  Arguments& arguments = invocation.arguments;
  ASSIGN_OR_RETURN(SecondServer second, ResolveUrls(command, arguments));
  if (command.has_sides && second.server.empty())
    second = {arguments.Text("--server"), StoreUse::kMakes};
  ASSIGN_OR_RETURN(Context context,
                   Context::Create(program, ForSide(command, arguments, "source"), command.store));
  if (!second.server.empty()) {
    RETURN_IF_ERROR(
        context.AddSecond(second.server, second.store, ForSide(command, arguments, "destination")));
  }
  return command.run(arguments, context);
}

ExitCode Main(const std::string& program, const std::vector<std::string>& words) {
  CatchInterrupts();
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);  // Its errors reach the user in ours.
  std::signal(SIGXFSZ, SIG_IGN);  // A file past `ulimit -f` fails like one on a full disk.
  std::signal(SIGPIPE, SIG_DFL);  // The wheel's launcher leaves it ignored.
  Outcome outcome = Run(program, words);
  if (outcome.ok() && std::ferror(stdout) != 0) {
    outcome = absl::InternalError("cannot write to standard output");
  }
  if (outcome.ok()) return *outcome;
  // Read from the words, because the failure may be that they did not parse.
  PrintError(outcome.status(), /*json=*/std::ranges::find(words, "--json") != words.end());
  return ExitCodeFor(outcome.status());
}

}  // namespace
}  // namespace shardkeep::internal::cli

int main(int argc, char** argv) {
  return static_cast<int>(shardkeep::internal::cli::Main(argv[0], {argv + 1, argv + argc}));
}
