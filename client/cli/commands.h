// The commands of `shardkeep`.
#pragma once

#include "client/cli/command.h"

namespace shardkeep::internal::cli {

// The program: its global options, and every command below.
Command RootCommand();

Command LsCommand();
Command FollowCommand();
Command InspectCommand();
Command DiffCommand();
Command VerifyCommand();
Command StatusCommand();
Command AbortCommand();
Command CpCommand();
Command SyncCommand();
Command RmCommand();
Command LabelCommand();
Command TagCommand();
Command UntagCommand();
Command PinCommand();
Command UnpinCommand();
Command RetentionCommand();
Command GcCommand();
Command ImportCommand();
Command ExportCommand();
Command WebCommand();
Command PingCommand();
Command CompletionCommand();

// Parameters that several commands take.
Parameter CheckpointParameter(std::string name, std::string help, Arity arity = Arity::kRequired);
// One that may be on another server than the first.
Parameter SecondCheckpointParameter(std::string name, std::string help, StoreUse store);
// For the commands that take no name.
Parameter ServerParameter();
Parameter KeysParameter();
Parameter DryRunParameter();

}  // namespace shardkeep::internal::cli
