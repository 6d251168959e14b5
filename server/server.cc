#include "server/server.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "common/listen_address.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/bucket/bucket_blob_store.h"
#include "server/store/store.h"

namespace shardkeep::server {
namespace {

// Room for the pack that it is writing, and as much again.
constexpr int64_t kCacheBytesPerStream = 80 * kMiB;

absl::StatusOr<bool> IsLocal(const std::string& address) {
  if (address.starts_with("unix:")) return true;
  const absl::StatusOr<ListenAddress> tcp = ListenAddress::Parse(address);
  if (tcp.ok()) return tcp->IsLoopback();
  return InvalidArgument("{} or unix:PATH", Message(tcp.status()));
}

absl::Status CheckExposure(const ServerOptions& options) {
  const ListenOptions& listen = options.listen;
  ASSIGN_OR_RETURN(const bool local, IsLocal(listen.address));
  if (listen.tls_cert_file.empty() != listen.tls_key_file.empty() ||
      (listen.tls_cert_file.empty() && !listen.tls_client_ca_file.empty())) {
    return InvalidArgument("TLS needs both --tls-cert and --tls-key");
  }
  if (local) return absl::OkStatus();
  if (options.token_file.empty() && listen.tls_client_ca_file.empty() && !options.insecure) {
    return InvalidArgument(
        "anyone who can reach {} could read and delete checkpoints; give --token-file or "
        "--tls-client-ca, or --insecure to allow that",
        Quote(listen.address));
  }
  if (listen.tls_cert_file.empty()) Log(Level::kWarning, "traffic is not encrypted");
  return absl::OkStatus();
}

absl::Status CheckRole(const ServerOptions& options) {
  if (options.role != Role::kBoth && options.store.bucket.url.empty()) {
    return InvalidArgument("a catalog and its data servers share a bucket; give --object-store");
  }
  if (!options.store.bucket.url.empty() &&
      options.store.bucket.cache_bytes < options.listen.max_streams * kCacheBytesPerStream) {
    return InvalidArgument(
        "--disk-cache-mib must be at least {} for {} streams; or lower --max-streams",
        options.listen.max_streams * kCacheBytesPerStream / kMiB, options.listen.max_streams);
  }
  if ((options.role == Role::kData) == options.catalog.address.empty()) {
    return InvalidArgument("--role data and --catalog go together");
  }
  if (options.role != Role::kData) return absl::OkStatus();
  if (!options.advertised_address.empty()) return ValidateHostPort(options.advertised_address);
  for (const char* unreachable : {"0.0.0.0:", "[::]:", "unix:"}) {
    if (!options.listen.address.starts_with(unreachable)) continue;
    return InvalidArgument("trainers cannot dial {}; give --advertise HOST:PORT",
                           Quote(options.listen.address));
  }
  return absl::OkStatus();
}

absl::StatusOr<ClusterTerms> TermsOf(const ServerOptions& options, BlobStore& blobs) {
  ASSIGN_OR_RETURN(const std::string bucket_id,
                   options.store.bucket.url.empty() ? "" : BucketId(blobs));
  return ClusterTerms{.object_store = std::string(absl::StripSuffix(options.store.bucket.url, "/")),
                      .bucket_id = bucket_id,
                      .requires_token = !options.token_file.empty(),
                      .requires_certificate = !options.listen.tls_client_ca_file.empty(),
                      .tls = !options.listen.tls_cert_file.empty()};
}

}  // namespace

Server::Server() = default;
Server::~Server() = default;

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  RETURN_IF_ERROR(CheckExposure(options));
  RETURN_IF_ERROR(CheckRole(options));
  auto server = std::make_unique<Server>();
  ASSIGN_OR_RETURN(server->access_, Access::Open(options.token_file));
  // Opening the store fences whichever server had it, so what can fail comes first.
  ASSIGN_OR_RETURN(server->listener_, Listener::Bind(options.listen));
  if (!options.metrics_address.empty()) {
    ASSIGN_OR_RETURN(server->exporter_, Exporter::Bind(options.metrics_address));
  }
  RETURN_IF_ERROR(options.role == Role::kData ? server->BecomeDataServer(options)
                                              : server->BecomeCatalog(options));
  Roles& roles = *server->roles_;
  roles.same_host = options.listen.same_host;
  roles.direct = server->listener_->has_direct_channel();
  roles.refused_connections = &server->listener_->refused_connections();
  if (server->exporter_) {
    server->exporter_->Serve(roles);
    Log(Level::kInfo, "serving metrics", {{"port", server->exporter_->port()}});
  }
  server->listener_->Serve(roles, *server->access_);
  if (server->store_) {
    server->background_ = std::make_unique<Background>(*server->store_, options.upkeep);
  } else {
    server->remote_link_->Join(options.advertised_address.empty() ? server->address()
                                                                  : options.advertised_address);
  }
  server->watcher_ = std::make_unique<Periodic>(absl::Seconds(1), [server = server.get()] {
    server->ReloadTokens();
    if (server->exporter_ && (server->store_ || server->remote_link_->joined())) {
      server->exporter_->AnnounceReady();
    }
    if (server->store_ && server->store_->ledger.replaced()) server->listener_->AnnounceShutdown();
  });
  return server;
}

absl::Status Server::BecomeCatalog(const ServerOptions& options) {
  ASSIGN_OR_RETURN(store_, Store::Open(options.store));
  ASSIGN_OR_RETURN(const ClusterTerms terms, TermsOf(options, *store_->blobs));
  roster_ = std::make_unique<Roster>(terms, options.role == Role::kBoth, store_->clock);
  if (options.role == Role::kBoth) own_link_ = LinkInProcess(*store_, *roster_);
  roles_.emplace(Roles{*store_->metrics, *store_->blobs, read_history_, checked_pieces_, deltas_,
                       store_.get(), roster_.get(), own_link_.get()});
  return absl::OkStatus();
}

absl::Status Server::BecomeDataServer(const ServerOptions& options) {
  const TlsFiles identity{.cert = options.listen.tls_cert_file, .key = options.listen.tls_key_file};
  ASSIGN_OR_RETURN(data_blobs_, OpenBucketBlobStore(options.store.bucket, options.store.directory,
                                                    data_metrics_));
  ASSIGN_OR_RETURN(const ClusterTerms terms, TermsOf(options, *data_blobs_));
  ASSIGN_OR_RETURN(remote_link_, RemoteLink::Create(options.catalog, identity, terms));
  roles_.emplace(Roles{.metrics = data_metrics_,
                       .blobs = *data_blobs_,
                       .read_history = read_history_,
                       .checked_pieces = checked_pieces_,
                       .deltas = deltas_,
                       .link = remote_link_.get()});
  return absl::OkStatus();
}

void Server::ReloadTokens() {
  const absl::Status reloaded = access_->Reload();
  if (std::exchange(reloaded_, reloaded) == reloaded || reloaded.ok()) return;
  Log(Level::kError, "keeping the earlier tokens", {{"error", reloaded}});
}

void Server::Drain(absl::Duration grace) {
  listener_->AnnounceShutdown();
  // A data server's streams lose at most their unsealed packs, which go to another.
  if (remote_link_) return remote_link_->Leave();
  store_->saves.Drain();
  const Clock& clock = Clock::Real();
  const absl::Time end = clock.Steady() + grace;
  const std::vector<std::shared_ptr<OpenSave>> saves = store_->saves.Open();
  // The last pause lets the last replies leave.
  for (bool waiting = !saves.empty(); waiting && clock.Steady() < end;) {
    waiting = std::ranges::any_of(saves, &OpenSave::IsUnderWay);
    absl::SleepFor(absl::Milliseconds(20));
  }
  if (const std::string slow = store_->blobs->waits().LongerThan(absl::Seconds(1)); !slow.empty()) {
    Log(Level::kWarning, "storage is not answering", {{"waiting_for", slow}});
  }
}

}  // namespace shardkeep::server
