#include "server/cluster/roster.h"

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "shardkeep/v1/cluster.pb.h"
#include "transport/channel.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kLongestSilence = absl::Seconds(5);
constexpr size_t kMaxDataServers = 1024;
constexpr size_t kMaxAddressBytes = 300;

absl::Status CheckTerms(const ClusterTerms& ours, const v1::RegisterRequest& theirs) {
  const auto refuse = [](std::string_view why) {
    return Error(absl::StatusCode::kFailedPrecondition, "the catalog {}", why);
  };
  if (ours.object_store.empty()) return refuse("has no --object-store for data servers to share");
  if (theirs.object_store() != ours.object_store) {
    return refuse(fmt::format("uses the object store {}, not {}", ours.object_store,
                              Quote(theirs.object_store())));
  }
  if (!theirs.bucket_id().empty() && theirs.bucket_id() != ours.bucket_id) {
    return refuse("uses another bucket of that name; check --s3-endpoint");
  }
  if (ours.requires_token && !theirs.requires_token()) {
    return refuse("requires tokens, so a data server needs --token-file too");
  }
  if (ours.requires_certificate && !theirs.requires_certificate()) {
    return refuse("requires client certificates, so a data server needs --tls-client-ca too");
  }
  if (ours.tls != theirs.tls()) return refuse("and a data server must both use TLS, or neither");
  return absl::OkStatus();
}

}  // namespace

absl::Status Roster::Register(const v1::RegisterRequest& request) {
  const std::string& address = request.address();
  RETURN_IF_ERROR(CheckLimit("bytes in an address", address.size(), kMaxAddressBytes));
  RETURN_IF_ERROR(ValidateHostPort(address));
  RETURN_IF_ERROR(CheckTerms(terms_, request));
  const MutexLock lock(mu_);
  if (request.leaving()) {
    if (heard_at_.erase(address) > 0) Log(Level::kInfo, "data server left", {{"address", address}});
    return absl::OkStatus();
  }
  if (!heard_at_.contains(address)) {
    RETURN_IF_ERROR(CheckLimit("data servers", heard_at_.size() + 1, kMaxDataServers));
    Log(Level::kInfo, "data server joined", {{"address", address}});
  }
  heard_at_[address] = clock_.Steady();
  return absl::OkStatus();
}

std::vector<std::string> Roster::Registered() {
  const MutexLock lock(mu_);
  std::erase_if(heard_at_, [oldest = clock_.Steady() - kLongestSilence](const auto& server) {
    if (server.second >= oldest) return false;
    Log(Level::kWarning, "data server fell silent", {{"address", server.first}});
    return true;
  });
  std::vector<std::string> addresses;
  addresses.reserve(heard_at_.size());
  for (const auto& [address, heard_at] : heard_at_) addresses.push_back(address);
  return addresses;
}

absl::StatusOr<std::vector<std::string>> Roster::Serving() {
  std::vector<std::string> addresses = Registered();
  if (catalog_serves_data_) addresses.emplace(addresses.begin());
  if (addresses.empty()) return absl::UnavailableError("no data server has registered");
  return addresses;
}

}  // namespace shardkeep::server
