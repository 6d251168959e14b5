#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

Outcome Ping(const Arguments& /*arguments*/, Context& context) {
  const absl::Time start = absl::Now();
  RETURN_IF_ERROR(context.client().Ping(context.call()));
  const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
  const std::string& server = context.server();
  context.Print(
      [&] { return Json::Object{{"server", server}, {"seconds", seconds}}; },
      [&] { return fmt::format("{} answered in {:.1f} ms.\n", Printable(server), 1e3 * seconds); });
  return ExitCode::kOk;
}

}  // namespace

Command PingCommand() {
  return {.name = "ping",
          .summary = "Check that the server answers",
          .parameters = {ServerParameter()},
          .examples = {"ping --server ckpt.internal:7070 --timeout 5s"},
          .run = Ping};
}

}  // namespace shardkeep::internal::cli
