// How a command is declared. Parsing, help and shell completion all derive from these tables.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace shardkeep::internal::cli {

class Context;

// docs/cli.md lists these for users.
enum class ExitCode : uint8_t {
  kOk = 0,
  kDifferent = 1,
  kBadInput = 2,
  kNotFound = 3,
  kConflict = 4,
  kUnavailable = 5,
  kDenied = 6,
  kDamaged = 7,
  kFailed = 8,
  kInterrupted = 130,
};

ExitCode ExitCodeFor(const absl::Status& status);

enum class Arity : uint8_t { kOptional, kRequired, kRepeated, kOneOrMore };

// What the shell offers for a value.
enum class Suggest : uint8_t { kNothing, kRun, kCheckpoint, kPath, kServer };

// What a command needs of a directory that is given as the server.
enum class StoreUse : uint8_t { kNone, kExisting, kMakes };

struct Parameter {
  // "--name" for an option. Anything else is positional, such as "RUN".
  std::string name;
  // What help calls an option's value, such as "GLOB". An option without one is a flag.
  std::string value = {};
  std::string help;
  Arity arity = Arity::kOptional;
  Suggest suggest = Suggest::kNothing;
  std::vector<std::string> choices = {};
  // Gives the value if the command line does not.
  std::string environment = {};
  // Unless it is kNone, this name may be on another server than the command's others.
  StoreUse second_store = StoreUse::kNone;

  bool is_option() const { return name.starts_with("--"); }
  bool is_flag() const { return is_option() && value.empty(); }
  bool takes_url() const { return suggest != Suggest::kNothing && suggest != Suggest::kPath; }
  bool repeats() const { return arity == Arity::kRepeated || arity == Arity::kOneOrMore; }
};

// A run's name, without the slash that completing a checkpoint's name leaves after it.
std::string WithoutSlash(std::string run);

// What was given for each parameter, by the parameter's name. Asking for another name is a bug.
class Arguments {
 public:
  void Set(const std::string& name, std::vector<std::string> values);

  const std::vector<std::string>& List(const std::string& name) const;
  bool Has(const std::string& name) const { return !List(name).empty(); }
  // Empty if not given.
  std::string Text(const std::string& name) const { return Has(name) ? List(name).back() : ""; }
  std::string Run(const std::string& name) const { return WithoutSlash(Text(name)); }
  absl::StatusOr<std::optional<int64_t>> Integer(const std::string& name) const;
  // Such as "90s", "1h30m" or "7d". A bare number counts seconds.
  absl::StatusOr<std::optional<absl::Duration>> Duration(const std::string& name) const;
  // From words of the form NAME=VALUE.
  absl::StatusOr<std::map<std::string, std::string>> Labels(const std::string& name) const;

 private:
  std::map<std::string, std::vector<std::string>> values_;
};

// A failure is printed by the caller, and decides the exit code.
using Outcome = absl::StatusOr<ExitCode>;

struct Command {
  std::string name;
  std::string summary;
  std::vector<Parameter> parameters = {};
  // Command lines, without the program's name.
  std::vector<std::string> examples = {};
  // A command has one of these two.
  Outcome (*run)(const Arguments&, Context&) = nullptr;
  std::vector<Command> subcommands = {};
  StoreUse store = StoreUse::kExisting;
  // Its first and second names have credentials of their own: --source-token and so on.
  bool has_sides = false;
};

}  // namespace shardkeep::internal::cli
