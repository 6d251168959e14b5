// The commands of `shardkeep`.
#pragma once

#include "client/cli/command.h"

namespace shardkeep::cli {

// The program: its global options, and every command below.
Command RootCommand();

Command LsCommand();
Command InspectCommand();
Command DiffCommand();
Command VerifyCommand();
Command StatusCommand();
Command AbortCommand();
Command CpCommand();
Command RmCommand();
Command PinCommand();
Command UnpinCommand();
Command RetentionCommand();
Command GcCommand();
Command ImportCommand();
Command ExportCommand();
Command PingCommand();
Command CompletionCommand();

// Parameters that several commands take.
Parameter CheckpointParameter(std::string name, std::string help, Arity arity = Arity::kRequired);
Parameter KeysParameter();
Parameter DryRunParameter();

}  // namespace shardkeep::cli
