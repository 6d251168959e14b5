#include "server/command_line.h"

#include <CLI/CLI.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "server/base/version.h"

namespace shardkeep {
namespace {

constexpr int kUsageError = 2;

std::string Variable(const std::string& flag) {
  return "SHARDKEEP_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
}

// Lines of `flag = value`. CLI11 would put the file before the environment.
class ConfigFile final : public CLI::ConfigBase {
 public:
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    const std::string text(std::istreambuf_iterator<char>(input), {});
    if (text.find('\0') != std::string::npos) {
      throw CLI::ConfigError("the config file is not UTF-8 text");
    }
    std::istringstream lines(std::string(absl::StripPrefix(text, "\xEF\xBB\xBF")));
    std::vector<CLI::ConfigItem> items = ConfigBase::from_config(lines);
    for (CLI::ConfigItem& item : items) std::ranges::replace(item.name, '_', '-');
    std::erase_if(items, [](const auto& item) { return std::getenv(Variable(item.name).c_str()); });
    return items;
  }
};

class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void Group(const std::string& group) { app_.option_defaults()->group(group); }

  CLI::Option* Text(const std::string& name, std::string& text, const std::string& kind,
                    const std::string& help) {
    return Named(app_.add_option("--" + name, text, help), name, kind)->capture_default_str();
  }

  void Switch(const std::string& name, bool& on, const std::string& help) {
    app_.add_flag("--" + name, on, help)->envname(Variable(name));
  }

  // A number of `unit`s.
  template <typename Quantity>
  void Amount(const std::string& name, Quantity& quantity, Quantity unit, double least,
              const std::string& help) {
    const auto set = [&quantity, unit, name, least](double count) {
      if (!(count >= least && count <= 1e6)) {
        throw CLI::ValidationError("--" + name,
                                   "must be from " + CLI::detail::to_string(least) + " to 1000000");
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

  flags.Group("Tuning");
  flags.Amount("max-streams", server.listen.max_streams, 1, 1, "Data streams served at once");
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
  app.set_config("--config", "", "A file of `flag = value` lines")->envname(Variable("config"));
  app.config_formatter(std::make_shared<ConfigFile>());
  app.allow_config_extras(CLI::config_extras_mode::error);
  app.require_subcommand(0, 1)->fallthrough();
  app.footer("A flag wins over its variable, and a variable over the config file.");
  Flags flags(app);
  AddServerFlags(flags, asked);
  std::string level = "info";
  flags.Text("log-level", level, "LEVEL", "The least that is logged")
      ->check(CLI::IsMember({"info", "warning", "error"}));

  flags.Group("Options");
  bool salvage = false;
  CLI::App* rebuild = app.add_subcommand("rebuild", "Make the catalog again from the log");
  rebuild->add_flag("--salvage", salvage, "Go on past lost records; this ends collection for good");
  CLI::App* token = app.add_subcommand("token", "Add a token to --token-file, and print it");
  token->add_option("name", asked.token_name, "Whose it is")->required();
  token->add_option("right", asked.token_right, "read, write or admin")->required();
  token->add_option("projects", asked.token_projects, "With commas between, or '*'")->required();

  try {
    app.parse(argc, argv);
    if (*token && asked.server.token_file.empty()) throw CLI::RequiredError("--token-file");
    if (!*token && asked.server.store.directory.empty()) throw CLI::RequiredError("--data-dir");
    if (asked.server.listen.max_streams > 1024) {
      throw CLI::ValidationError("--max-streams", "must be at most 1024");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (level != "info") asked.log_level = level == "error" ? Level::kError : Level::kWarning;
  if (*token) asked.command = Invocation::Command::kToken;
  if (*rebuild) {
    asked.command = Invocation::Command::kRebuild;
    asked.server.store.rebuild =
        salvage ? StoreOptions::Rebuild::kSalvage : StoreOptions::Rebuild::kYes;
  }
  return asked;
}

}  // namespace shardkeep
