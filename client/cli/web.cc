#include <malloc.h>

#include <csignal>

#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/web/gateway.h"
#include "common/descriptors.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

constexpr char kDefaultWebAddress[] = "127.0.0.1:7080";

Outcome RunWeb(const Arguments& arguments, Context& context) {
  if (!context.client_options().token.empty()) {
    PrintWarning("the token is not used: each request is made with its caller's own");
  }
  RaiseDescriptorLimit();         // A download takes several.
  mallopt(M_ARENA_MAX, 2);        // Otherwise each thread keeps what its largest request once took.
  std::signal(SIGPIPE, SIG_IGN);  // A caller that hangs up must not end the others' downloads.
  const std::string address = arguments.Text("--listen");
  ASSIGN_OR_RETURN(
      const auto gateway,
      web::Gateway::Start(
          {.http = {address.empty() ? kDefaultWebAddress : address, arguments.Text("--tls-cert"),
                    arguments.Text("--tls-key")},
           .allowed_hosts = arguments.List("--allow-host"),
           .insecure = arguments.Has("--insecure"),
           .server = context.server(),
           .connect = [&](const std::string& token) { return context.ConnectWith(token); },
           .timeout = context.call().timeout,
           .warn = [](const absl::Status& it) { PrintWarning(Printable(Message(it))); }}));
  Write(context.json()
            ? Json(Json::Object{{"url", gateway->url()}}).Compact() + "\n"
            : fmt::format("Serving {} at {}\n", Printable(context.server()), gateway->url()));
  while (!Interrupted()) absl::SleepFor(absl::Milliseconds(100));
  return ExitCode::kOk;
}

}  // namespace

Command WebCommand() {
  return {.name = "web",
          .summary = "Serve the store to browsers and to from_pretrained, read-only",
          .parameters = {ServerParameter(),
                         {.name = "--listen",
                          .value = "HOST:PORT",
                          .help = fmt::format("{} by default", kDefaultWebAddress)},
                         {.name = "--allow-host",
                          .value = "NAME",
                          .help = "A name that callers reach the gateway by, or '*' for any",
                          .arity = Arity::kRepeated},
                         {.name = "--tls-cert",
                          .value = "FILE",
                          .help = "Serve HTTPS, with this certificate chain",
                          .suggest = Suggest::kPath},
                         {.name = "--tls-key",
                          .value = "FILE",
                          .help = "That certificate's private key",
                          .suggest = Suggest::kPath},
                         {.name = "--insecure",
                          .help = "Listen beyond loopback although the server asks for no token"}},
          .examples = {"web", "--server ./ckpts web",
                       "web --listen 0.0.0.0:7080 --allow-host ckpt.internal --tls-cert web.pem "
                       "--tls-key web.key"},
          .run = RunWeb};
}

}  // namespace shardkeep::internal::cli
