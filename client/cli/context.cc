#include "client/cli/context.h"

#include <atomic>
#include <csignal>
#include <cstdio>

#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::cli {
namespace {

std::atomic<bool> interrupted = false;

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

absl::StatusOr<Context> Context::Create(std::string program, const Arguments& arguments) {
  ClientOptions options{
      .address = arguments.Has("--server") ? arguments.Text("--server") : "127.0.0.1:7070",
      .token = arguments.Text("--token"),
      .tls = arguments.Has("--tls"),
      .tls_ca_file = arguments.Text("--ca-cert"),
      .tls_cert_file = arguments.Text("--client-cert"),
      .tls_key_file = arguments.Text("--client-key")};
  ASSIGN_OR_RETURN(Client client, Client::Create(options));
  ASSIGN_OR_RETURN(const std::optional<absl::Duration> timeout, arguments.Duration("--timeout"));

  Context context(std::move(client));
  context.program_ = std::move(program);
  context.client_options_ = std::move(options);
  context.call_.timeout = timeout.value_or(context.call_.timeout);
  context.call_.keep_going = [](int64_t /*done_bytes*/) { return !Interrupted(); };
  context.json_ = arguments.Has("--json");
  return context;
}

void Context::Print(const std::function<Json()>& json,
                    const std::function<std::string()>& text) const {
  Write(json_ ? json().Indented() + "\n" : text());
}

void Write(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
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

}  // namespace shardkeep::cli
