#include "client/cli/context.h"

#include <atomic>
#include <csignal>
#include <cstdio>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/operations/addresses.h"
#include "client/operations/private_server.h"
#include "common/home.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

constexpr char kDefaultServer[] = "127.0.0.1:7070";

std::atomic<bool> interrupted = false;

// A host without its port must not quietly become a local directory.
bool IsDirectory(const std::string& server) {
  return !server.starts_with("unix:") && server.find("://") == std::string::npos &&
         (server.starts_with('.') || server.find('/') != std::string::npos);
}

absl::StatusOr<std::shared_ptr<PrivateServer>> ServeDirectory(const Path& directory, StoreUse store,
                                                              const CallOptions& call) {
  std::error_code error;
  if (store == StoreUse::kExisting && !std::filesystem::is_directory(directory / "log", error)) {
    return InFile(directory, NotFound("there is no Shardkeep store here"));
  }
  const Path beside =
      std::filesystem::read_symlink("/proc/self/exe", error).replace_filename("shardkeep-server");
  return PrivateServer::Join(
      directory, std::filesystem::exists(beside, error) ? beside : beside.filename(), call);
}

}  // namespace

void CatchInterrupts() {
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited = {};
    sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // As under nohup.
  }
}

bool Interrupted() { return interrupted; }

absl::StatusOr<std::string> UsualServer(const Arguments& arguments) {
  if (!arguments.Has("--server")) return kDefaultServer;
  const std::string given = arguments.Text("--server");
  const std::optional<Url> url = ParseUrl(given);
  if (url && !url->name.empty()) {
    return InvalidArgument("--server takes a server, and {} names a run or a checkpoint",
                           Quote(given));
  }
  return ExpandHome(url ? url->server : given);
}

absl::StatusOr<Context> Context::Create(std::string program, const Arguments& arguments,
                                        StoreUse store) {
  CallOptions call{.keep_going = [](int64_t /*done_bytes*/) { return !Interrupted(); }};
  ASSIGN_OR_RETURN(const std::optional<absl::Duration> timeout, arguments.Duration("--timeout"));
  call.timeout = timeout.value_or(call.timeout);

  ASSIGN_OR_RETURN(std::string server,
                   store == StoreUse::kNone ? kDefaultServer : UsualServer(arguments));
  ClientOptions options{.address = server,
                        .token = arguments.Text("--token"),
                        .tls = arguments.Has("--tls"),
                        .tls_ca_file = arguments.Text("--ca-cert"),
                        .tls_cert_file = arguments.Text("--client-cert"),
                        .tls_key_file = arguments.Text("--client-key")};
  std::shared_ptr<PrivateServer> private_server;
  if (IsDirectory(server)) {
    ASSIGN_OR_RETURN(private_server, ServeDirectory(server, store, call));
    options = {.address = private_server->address()};
  }
  ASSIGN_OR_RETURN(Client client,
                   private_server ? private_server->Connect() : Client::Create(options));

  Context context(std::move(client));
  context.private_server_ = std::move(private_server);
  context.server_ = std::move(server);
  context.program_ = std::move(program);
  context.client_options_ = std::move(options);
  context.call_ = std::move(call);
  context.json_ = arguments.Has("--json");
  return context;
}

absl::Status Context::AddSecond(const std::string& server, StoreUse store, Arguments arguments) {
  arguments.Set("--server", {server});
  ASSIGN_OR_RETURN(Context second, Create(program_, arguments, store));
  is_one_of_two_ = second.is_one_of_two_ = true;
  second_ = std::make_shared<const Context>(std::move(second));
  return absl::OkStatus();
}

absl::StatusOr<Client> Context::ConnectWith(const std::string& token) const {
  if (private_server_) return private_server_->Connect();
  ClientOptions options = client_options_;
  options.token = token;
  return Client::Create(options);
}

std::string Context::Shown(std::string_view name) const {
  if (!is_one_of_two_) return std::string(name);
  return fmt::format("shardkeep://{}/{}",
                     absl::StrReplaceAll(server_, {{"%", "%25"}, {"/", "%2F"}}), name);
}

void Context::Print(const std::function<Json()>& json,
                    const std::function<std::string()>& text) const {
  Write(json_ ? json().Indented() + "\n" : text());
}

void Write(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

void PrintWarning(std::string_view text) {
  if (!text.empty()) fmt::print(stderr, "shardkeep: warning: {}\n", text);
}

void PrintError(const absl::Status& status, bool json) {
  std::string text;
  if (json) {
    const Json error = Json::Object{{"code", absl::StatusCodeToString(status.code())},
                                    {"message", Message(status)}};
    text = Json(Json::Object{{"error", error}}).Compact() + "\n";
  } else {
    text = "shardkeep: ";
    for (const absl::string_view line : absl::StrSplit(status.message(), '\n')) {
      text += Printable({line.data(), line.size()}) + "\n";
    }
  }
  std::fputs(text.c_str(), stderr);
}

}  // namespace shardkeep::internal::cli
