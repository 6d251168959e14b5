#include "server/command_line.h"

#include <CLI/CLI.hpp>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/home.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/setting_lines.h"
#include "server/base/version.h"
#include "transport/credentials.h"

namespace shardkeep::server {
namespace {

constexpr int kUsageError = 2;

std::string Variable(const std::string& flag) {
  return "SHARDKEEP_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
}

// A value is quoted, or runs to the end of the line or to a # that follows a space.
std::string ValueOf(absl::string_view text) {
  if (absl::StartsWith(text, "\"") || absl::StartsWith(text, "'")) {
    const size_t end = text.find(text.front(), 1);
    const bool closed = end != absl::string_view::npos;
    const absl::string_view rest = closed ? absl::StripAsciiWhitespace(text.substr(end + 1)) : text;
    if (!rest.empty() && rest.front() != '#') throw CLI::ConfigError("its quotes do not match");
    return std::string(text.substr(1, end - 1));
  }
  if (absl::StartsWith(text, "#")) return "";
  return std::string(
      absl::StripAsciiWhitespace(text.substr(0, std::min(text.find(" #"), text.find("\t#")))));
}

void ApplyLine(CLI::App& app, absl::string_view line, std::set<std::string>& seen) {
  const size_t equals = line.find('=');
  if (equals == absl::string_view::npos) throw CLI::ConfigError("expected flag = value");
  const std::string name = absl::StrReplaceAll(
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(line.substr(0, equals))), {{"_", "-"}});
  const std::string value = ValueOf(absl::StripAsciiWhitespace(line.substr(equals + 1)));
  if (const absl::Status spaced = CheckSpaces(name + value); !spaced.ok()) {
    throw CLI::ConfigError(std::string(spaced.message()));
  }
  CLI::Option* option = app.get_option_no_throw("--" + name);
  if (option == nullptr || !option->get_configurable()) {
    throw CLI::ConfigError("there is no setting " + Quote(name));
  }
  if (!seen.insert(name).second) throw CLI::ConfigError(name + " is set twice");
  if (value.empty()) throw CLI::ConfigError(name + " has no value");
  if (option->count() == 0) option->add_result(value)->run_callback();
}

// Sets what neither a flag nor a variable has. CLI11's own reader would put the file before the
// environment, cut a path at a #, and take [::1]:7070 for a list that goes on over the next lines.
void ApplyConfigFile(CLI::App& app, const std::string& path) {
  const absl::StatusOr<std::string> text = ReadCredentialFile(path);
  if (!text.ok()) throw CLI::ConfigError(std::string(text.status().message()));
  const absl::StatusOr<std::vector<SettingLine>> lines = SettingLines(*text);
  if (!lines.ok()) {
    throw CLI::ConfigError(Quote(path) + ": " + std::string(lines.status().message()));
  }
  std::set<std::string> seen;
  for (const auto& [number, line, indent] : *lines) {
    try {
      ApplyLine(app, line, seen);
    } catch (const CLI::ParseError& error) {
      throw CLI::ConfigError(fmt::format("{}: line {}: {}", Quote(path), number, error.what()));
    }
  }
}

class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void Group(const std::string& group) { app_.option_defaults()->group(group); }

  CLI::Option* Text(const std::string& name, std::string& text, const std::string& kind,
                    const std::string& help) {
    // An unset shell variable must not turn --token-file off.
    const auto is_given = [](const std::string& value) {
      return value.empty() ? "it is empty" : "";
    };
    return Named(app_.add_option("--" + name, text, help), name, kind)
        ->capture_default_str()
        ->check(is_given);
  }

  void Switch(const std::string& name, bool& on, const std::string& help) {
    app_.add_flag("--" + name, on, help)->envname(Variable(name));
  }

  // A number of `unit`s.
  template <typename Quantity>
  void Amount(const std::string& name, Quantity& quantity, Quantity unit, double least,
              const std::string& help) {
    const auto set = [&quantity, unit, name, least](double count) {
      if (std::isnan(count) || count < least || count > 1e8) {
        throw CLI::ValidationError(
            "--" + name, "must be from " + CLI::detail::to_string(least) + " to 100000000");
      }
      quantity = static_cast<Quantity>(unit * count);
    };
    Named(app_.add_option_function<double>("--" + name, set, help), name, "N")
        ->default_str(std::to_string(quantity / unit));
  }

 private:
  static CLI::Option* Named(CLI::Option* option, const std::string& name, const std::string& kind) {
    return option->envname(Variable(name))->type_name(kind);
  }

  CLI::App& app_;
};

void AddServerFlags(Flags& flags, Invocation& asked) {
  ServerOptions& server = asked.server;
  flags.Text("data-dir", server.store.directory, "DIR", "Where checkpoints are kept; required");
  flags.Text("listen", server.listen.address, "ADDRESS", "HOST:PORT or unix:PATH");
  flags.Text("metrics-listen", server.metrics_address, "IP:PORT", "Serve /metrics here");

  flags.Group("Access");
  flags.Text("token-file", server.token_file, "FILE", "Require one of these tokens");
  flags.Text("tls-cert", server.listen.tls_cert_file, "PEM", "The server's certificate chain");
  flags.Text("tls-key", server.listen.tls_key_file, "PEM", "Its private key");
  flags.Text("tls-client-ca", server.listen.tls_client_ca_file, "PEM",
             "Require client certificates from these authorities");
  flags.Switch("insecure", server.insecure, "Listen beyond loopback without authentication");

  flags.Group("Object store");
  BucketOptions& bucket = server.store.bucket;
  flags.Text("object-store", bucket.url, "URL",
             "Keep the store in s3://BUCKET[/PREFIX] or gs://...");
  flags.Text("s3-endpoint", bucket.endpoint, "URL", "The bucket's service, if it is not AWS");
  flags.Text("s3-region", bucket.region, "REGION", "By default AWS's own setting, or us-east-1");
  flags.Text("s3-addressing", bucket.addressing, "STYLE", "Put the bucket in the path or the host")
      ->check(CLI::IsMember({"path", "virtual"}));
  flags.Text("s3-kms-key", bucket.kms_key, "KEY", "Have the service encrypt with this KMS key");
  flags.Amount("s3-retry-seconds", bucket.patience, absl::Seconds(1), 0,
               "How long one request is retried");
  flags.Amount("disk-cache-mib", bucket.cache_bytes, kMiB, 1, "Disk for the bucket's packs");

  flags.Group("Data servers");
  flags.Text("role", asked.role, "ROLE", "Plan and commit, move bytes, or both")
      ->check(CLI::IsMember({"both", "catalog", "data"}));
  flags.Text("catalog", server.catalog.address, "HOST:PORT", "The catalog to register with");
  flags.Text("catalog-token-file", server.catalog.token_file, "FILE", "A token with admin on '*'");
  flags.Text("catalog-tls-ca", server.catalog.tls_ca_file, "PEM", "Reach the catalog with TLS");
  flags.Text("advertise", server.advertised_address, "HOST:PORT",
             "Where trainers find this server");

  flags.Group("Tuning");
  flags.Amount("max-streams", server.listen.max_streams, 1, 1, "Data streams served at once");
  flags.Switch("no-same-host", asked.no_same_host, "Never use shared memory or lend packs");
  flags.Switch("no-direct", asked.no_direct, "Move bytes between hosts only over gRPC");
  flags.Amount("cache-mib", server.store.cache_bytes, kMiB, 1, "Memory for plans and manifests");
  flags.Amount("lease-seconds", server.store.lease, absl::Seconds(1), 0.01,
               "How long an interrupted save or load has to come back");
  flags.Amount("upkeep-mib-per-second", server.upkeep.bytes_per_second, kMiB, 0.01,
               "The pace of compaction, and of the scrub");
  flags.Amount("scrub-hours", server.upkeep.scrub_interval, absl::Hours(1), 0,
               "The pause between scrubs; 0 turns them off");
  flags.Amount("shutdown-seconds", asked.shutdown_grace, absl::Seconds(1), 0,
               "How long SIGTERM waits for saves under way");

  flags.Group("Supervision");
  flags.Switch("log-json", asked.log_json, "Log JSON, not key=value");
  flags.Text("address-file", asked.address_file, "FILE", "Write the address here once serving");
  flags.Text("exit-when-unused", asked.exit_when_unused, "FILE",
             "Exit once no process holds a lock on this file");
}

}  // namespace

std::variant<Invocation, int> ParseCommandLine(int argc, char** argv) {
  Invocation asked;
  CLI::App app("Keeps the checkpoints of distributed training.", "shardkeep-server");
  app.set_version_flag("--version", Version());
  app.require_subcommand(0, 1)->fallthrough();
  app.footer("A flag wins over its variable, and a variable over the config file.");
  Flags flags(app);
  std::string config;
  flags.Text("config", config, "FILE", "A file of `flag = value` lines")->configurable(false);
  AddServerFlags(flags, asked);
  std::string level = "info";
  flags.Text("log-level", level, "LEVEL", "The least that is logged")
      ->check(CLI::IsMember({"info", "warning", "error"}));

  flags.Group("Options");
  bool salvage = false;
  CLI::App* rebuild = app.add_subcommand("rebuild", "Make the catalog again from the log");
  rebuild->add_flag("--salvage", salvage, "Go on past lost records; this ends collection for good");
  CLI::App* check = app.add_subcommand("check", "Try the directory or bucket, without taking it");
  CLI::App* backup = app.add_subcommand("backup", "Copy the store, even while it is being served");
  backup->add_option("destination", asked.backup_directory, "A new directory")->required();
  CLI::App* token = app.add_subcommand("token", "Add a token to --token-file, and print it");
  token->add_option("name", asked.token_name, "Whose it is")->required();
  token->add_option("right", asked.token_right, "read, write or admin")->required();
  token->add_option("projects", asked.token_projects, "With commas between, or '*'")->required();

  try {
    app.parse(argc, argv);
    if (!config.empty()) ApplyConfigFile(app, config);
    if (*token && asked.server.token_file.empty()) throw CLI::RequiredError("--token-file");
    if (!*token && asked.server.store.directory.empty()) throw CLI::RequiredError("--data-dir");
    if (const BucketOptions& bucket = asked.server.store.bucket;
        bucket.url.empty() && !bucket.endpoint.empty()) {
      throw CLI::RequiresError("--s3-endpoint", "--object-store");
    }
    if (asked.server.listen.max_streams > 1024) {
      throw CLI::ValidationError("--max-streams", "must be at most 1024");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  asked.server.store.directory = ExpandHome(asked.server.store.directory);
  asked.server.listen.same_host = !asked.no_same_host;
  asked.server.listen.direct = !asked.no_direct;
  if (asked.role != "both") asked.server.role = asked.role == "data" ? Role::kData : Role::kCatalog;
  if (level != "info") asked.log_level = level == "error" ? Level::kError : Level::kWarning;
  if (*token) asked.command = Invocation::Command::kToken;
  if (*check) asked.command = Invocation::Command::kCheck;
  if (*backup) asked.command = Invocation::Command::kBackup;
  if (*rebuild) {
    asked.command = Invocation::Command::kRebuild;
    asked.server.store.rebuild =
        salvage ? StoreOptions::Rebuild::kSalvage : StoreOptions::Rebuild::kYes;
  }
  return asked;
}

}  // namespace shardkeep::server
