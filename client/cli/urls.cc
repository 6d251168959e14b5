#include "client/cli/urls.h"

#include <set>

#include "absl/strings/str_join.h"
#include "client/cli/context.h"
#include "client/operations/addresses.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

// Returns the servers that the parameter's values are on.
absl::StatusOr<std::set<std::string>> Resolve(const Parameter& parameter, const std::string& usual,
                                              Arguments& arguments) {
  std::set<std::string> servers;
  std::vector<std::string> names;
  const bool is_server = parameter.suggest == Suggest::kServer;
  for (const std::string& word : arguments.List(parameter.name)) {
    const Url url = ParseUrl(word).value_or(is_server ? Url{word, ""} : Url{"", word});
    if (is_server && !url.name.empty()) {
      return InvalidArgument("{} names more than a server; give shardkeep://HOST:PORT",
                             Quote(word));
    }
    servers.insert(url.server.empty() ? usual : url.server);
    if (!url.name.empty() || word.empty()) {
      names.push_back(url.name);
    } else if (parameter.arity != Arity::kOptional) {
      return InvalidArgument("{} names only a server; {} is shardkeep://HOST:PORT/RUN/NAME",
                             Quote(word), parameter.name);
    }
  }
  arguments.Set(parameter.name, std::move(names));
  return servers;
}

}  // namespace

absl::StatusOr<SecondServer> ResolveUrls(const Command& command, Arguments& arguments) {
  if (command.store == StoreUse::kNone) return SecondServer();
  ASSIGN_OR_RETURN(const std::string usual, UsualServer(arguments));
  std::set<std::string> servers;
  SecondServer second;
  for (const Parameter& parameter : command.parameters) {
    if (!parameter.takes_url()) continue;
    ASSIGN_OR_RETURN(std::set<std::string> named, Resolve(parameter, usual, arguments));
    if (parameter.second_store == StoreUse::kNone) {
      servers.merge(named);
    } else if (named != servers) {
      second = {*named.begin(), parameter.second_store};
    }
  }
  if (servers.size() > 1) {
    return InvalidArgument("{} works on one server at a time, and these names are on {}",
                           command.name, Printable(absl::StrJoin(servers, " and ")));
  }
  if (!servers.empty()) arguments.Set("--server", {*servers.begin()});
  return second;
}

}  // namespace shardkeep::internal::cli
