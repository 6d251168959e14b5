#include "server/cluster/catalog_link.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>

#include "common/text.h"
#include "server/base/logging.h"
#include "server/store/store.h"
#include "shardkeep/v1/cluster.pb.h"
#include "transport/byte_buffer.h"
#include "transport/convert.h"
#include "transport/credentials.h"
#include "transport/routing.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kHeartbeat = absl::Seconds(1);
constexpr absl::Duration kRegisterTimeout = absl::Seconds(2);
constexpr absl::Duration kReportTimeout = absl::Seconds(10);

// It takes as many draws as there are servers, on average.
PackId DrawPackId(SaveId save, std::span<const std::string> servers, const std::string& self) {
  const bool listed = std::ranges::find(servers, self) != servers.end();
  for (;;) {
    const PackId id = PackId::New(save);
    if (!listed || servers[ServerFor(id.Encode(), servers)] == self) return id;
  }
}

class InProcessLink final : public CatalogLink {
 public:
  InProcessLink(Store& store, Roster& roster) : store_(store), roster_(roster) {}

  PackId NewPackId(SaveId save) override { return DrawPackId(save, *roster_.Serving(), ""); }

  void ReportDamage(const std::string& project, PackId pack, int64_t offset_bytes) override {
    store_.inspector.InspectReported(project, pack, offset_bytes).IgnoreError();
  }

 private:
  Store& store_;
  Roster& roster_;
};

class GrpcLink final : public RemoteLink {
 public:
  GrpcLink(LinkOptions options, std::shared_ptr<grpc::ChannelCredentials> credentials,
           const ClusterTerms& terms)
      : options_(std::move(options)), credentials_(std::move(credentials)) {
    registration_.set_object_store(terms.object_store);
    registration_.set_requires_token(terms.requires_token);
    registration_.set_requires_certificate(terms.requires_certificate);
    registration_.set_bucket_id(terms.bucket_id);
    registration_.set_tls(terms.tls);
  }

  ~GrpcLink() override { Leave(); }

  PackId NewPackId(SaveId save) override {
    const MutexLock lock(mu_);
    return DrawPackId(save, servers_, address_);
  }

  void ReportDamage(const std::string& project, PackId pack, int64_t offset_bytes) override {
    v1::ReportDamageRequest request;
    request.set_project(project);
    request.set_pack_id(pack.Encode());
    request.set_offset_bytes(offset_bytes);
    v1::ReportDamageResponse response;
    if (const absl::Status told = Ask("ReportDamage", request, &response, kReportTimeout);
        !told.ok()) {
      Log(Level::kWarning, "cannot report damage", {{"error", told}});
    }
  }

  void Join(const std::string& address) override {
    registration_.set_address(address);
    Register();
    heartbeat_ = std::make_unique<Periodic>(kHeartbeat, [this] { Register(); });
  }

  void Leave() override {
    if (!std::exchange(heartbeat_, nullptr)) return;
    registration_.set_leaving(true);
    Register();
  }

  bool joined() override {
    const MutexLock lock(mu_);
    return !address_.empty();
  }

 private:
  void Register() {
    v1::RegisterResponse response;
    const absl::Status status = Ask("Register", registration_, &response, kRegisterTimeout);
    if (std::exchange(last_outcome_, status.code()) != status.code()) {
      if (status.ok()) Log(Level::kInfo, "registered", {{"catalog", options_.address}});
      if (!status.ok()) Log(Level::kError, "cannot register", {{"error", status}});
    }
    if (!status.ok()) return;
    const MutexLock lock(mu_);
    address_ = registration_.address();
    servers_.assign(response.data_servers().begin(), response.data_servers().end());
  }

  std::shared_ptr<grpc::Channel> Channel() {
    const MutexLock lock(mu_);
    return channel_ ? channel_
                    : channel_ = Dial({.address = options_.address}, credentials_).channel;
  }

  absl::Status Ask(std::string_view method, const google::protobuf::MessageLite& request,
                   google::protobuf::MessageLite* response, absl::Duration timeout) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    if (!options_.token_file.empty()) {
      ASSIGN_OR_RETURN(const std::string token, ReadToken(options_.token_file));
      context.AddMetadata("authorization", "Bearer " + token);
    }
    const std::string path = fmt::format("/shardkeep.v1.ClusterService/{}", method);
    const std::shared_ptr<grpc::Channel> channel = Channel();
    grpc::CompletionQueue queue;
    grpc::ByteBuffer reply;
    grpc::Status status;
    const auto call = grpc::GenericStub(channel).PrepareUnaryCall(
        &context, path, ToByteBuffer(Encode(request)), &queue);
    call->StartCall();
    call->Finish(&reply, &status, nullptr);
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    if (status.ok()) return Decode(TakeInbound(reply), response).status();
    // The name may lead to another catalog by now.
    const MutexLock lock(mu_);
    channel_ = nullptr;
    return FromWire({status.error_code(), status.error_message(), status.error_details()});
  }

  const LinkOptions options_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  // These two belong to the heartbeat while it runs.
  v1::RegisterRequest registration_;
  absl::StatusCode last_outcome_ = absl::StatusCode::kUnknown;
  Mutex mu_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mu_);
  std::string address_ ABSL_GUARDED_BY(mu_);
  std::vector<std::string> servers_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<Periodic> heartbeat_;
};

}  // namespace

std::unique_ptr<CatalogLink> LinkInProcess(Store& store, Roster& roster) {
  return std::make_unique<InProcessLink>(store, roster);
}

absl::StatusOr<std::unique_ptr<RemoteLink>> RemoteLink::Create(const LinkOptions& options,
                                                               TlsFiles identity,
                                                               const ClusterTerms& terms) {
  RETURN_IF_ERROR(ValidateHostPort(options.address));
  if (!options.token_file.empty()) RETURN_IF_ERROR(ReadToken(options.token_file).status());
  identity.ca = options.tls_ca_file;
  ASSIGN_OR_RETURN(
      auto credentials,
      ChannelCredentials(identity.ca.empty() ? std::nullopt : std::optional(identity)));
  return std::make_unique<GrpcLink>(options, std::move(credentials), terms);
}

}  // namespace shardkeep::server
