#include "client/cli/commands.h"

namespace shardkeep::internal::cli {

Command RootCommand() {
  return {
      .name = "shardkeep",
      .summary = "Manage the checkpoints of a Shardkeep server",
      .parameters = {{.name = "--server",
                      .value = "ADDRESS",
                      .help =
                          "HOST:PORT, or a directory such as ./ckpts; 127.0.0.1:7070 by default",
                      .suggest = Suggest::kPath,
                      .environment = "SHARDKEEP_SERVER"},
                     {.name = "--json", .help = "Print JSON in place of text"},
                     {.name = "--timeout",
                      .value = "DURATION",
                      .help = "Give up after this long without progress; 5m by default"},
                     {.name = "--token",
                      .value = "TOKEN",
                      .help =
                          "A bearer token; other users can see arguments, so prefer the variable",
                      .environment = "SHARDKEEP_TOKEN"},
                     {.name = "--tls", .help = "Use TLS, trusting the system's authorities"},
                     {.name = "--ca-cert",
                      .value = "FILE",
                      .help = "Use TLS, trusting these authorities",
                      .suggest = Suggest::kPath,
                      .environment = "SHARDKEEP_CA_CERT"},
                     {.name = "--client-cert",
                      .value = "FILE",
                      .help = "This client's certificate, for mutual TLS",
                      .suggest = Suggest::kPath,
                      .environment = "SHARDKEEP_CLIENT_CERT"},
                     {.name = "--client-key",
                      .value = "FILE",
                      .help = "That certificate's private key",
                      .suggest = Suggest::kPath,
                      .environment = "SHARDKEEP_CLIENT_KEY"}},
      .examples = {"ls", "--server ckpt.internal:7070 inspect llama/latest",
                   "--server ./ckpts ls llama", "ls shardkeep://ckpt.internal:7070/llama",
                   "export --help"},
      .subcommands = {LsCommand(),     FollowCommand(),    InspectCommand(), DiffCommand(),
                      VerifyCommand(), StatusCommand(),    AbortCommand(),   CpCommand(),
                      SyncCommand(),   RmCommand(),        LabelCommand(),   TagCommand(),
                      UntagCommand(),  PinCommand(),       UnpinCommand(),   RetentionCommand(),
                      GcCommand(),     ImportCommand(),    ExportCommand(),  WebCommand(),
                      PingCommand(),   CompletionCommand()},
  };
}

Parameter CheckpointParameter(std::string name, std::string help, Arity arity) {
  return {.name = std::move(name),
          .help = std::move(help),
          .arity = arity,
          .suggest = Suggest::kCheckpoint};
}

Parameter SecondCheckpointParameter(std::string name, std::string help, StoreUse store) {
  Parameter parameter = CheckpointParameter(std::move(name), std::move(help));
  parameter.second_store = store;
  return parameter;
}

Parameter ServerParameter() {
  return {.name = "URL",
          .help = "shardkeep://HOST:PORT, in place of --server",
          .suggest = Suggest::kServer};
}

Parameter KeysParameter() {
  return {.name = "--keys",
          .value = "GLOB",
          .help = "Only these keys and those below them; may be repeated",
          .arity = Arity::kRepeated};
}

Parameter DryRunParameter() {
  return {.name = "--dry-run", .help = "Say what would happen, and change nothing"};
}

}  // namespace shardkeep::internal::cli
