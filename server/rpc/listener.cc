#include "server/rpc/listener.h"

#include <google/protobuf/descriptor.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <deque>
#include <future>
#include <mutex>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/rpc/acceptor.h"
#include "server/rpc/call.h"
#include "server/rpc/direct_call.h"
#include "server/rpc/methods.h"
#include "transport/credentials.h"
#include "transport/grpc_setup.h"

namespace shardkeep::server {
namespace {

constexpr int kPlanningThreads = 16;
constexpr int kChangeThreads = 8;
constexpr int kQueryThreads = 4;
// For the calls that leave the queue, since a direct call keeps its thread.
constexpr int kSpareDataThreads = 1;
constexpr int kLongCalls = 4;
// Calls of each method that gRPC can hand over without waiting for us.
constexpr int kOffers = 4;
constexpr absl::Duration kTickEvery = absl::Milliseconds(50);

// On the wire every call is a stream each way, so all methods are served as that, in raw bytes.
class RawService final : public grpc::Service {
 public:
  explicit RawService(const google::protobuf::ServiceDescriptor& descriptor)
      : descriptor_(descriptor) {
    for (int i = 0; i < descriptor.method_count(); ++i) {
      paths_.push_back(fmt::format("/{}/{}", descriptor.full_name(), descriptor.method(i)->name()));
      AddMethod(new grpc::internal::RpcServiceMethod(
          paths_.back().c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRaw(i);
    }
  }

  const google::protobuf::ServiceDescriptor& descriptor() const { return descriptor_; }
  using grpc::Service::RequestAsyncBidiStreaming;

 private:
  const google::protobuf::ServiceDescriptor& descriptor_;
  std::deque<std::string> paths_;
};

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials(const ListenOptions& options) {
  if (options.tls_cert_file.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls(
      options.tls_client_ca_file.empty()
          ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
          : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  auto& pair = tls.pem_key_cert_pairs.emplace_back();
  ASSIGN_OR_RETURN(pair.cert_chain, ReadPem(options.tls_cert_file));
  ASSIGN_OR_RETURN(pair.private_key, ReadPem(options.tls_key_file));
  ASSIGN_OR_RETURN(tls.pem_root_certs, ReadPem(options.tls_client_ca_file));
  return grpc::SslServerCredentials(tls);
}

// gRPC says nothing if it cannot use the credentials for connections that it is handed, so they are
// tried on a server that has no methods and a name that nobody knows.
bool AreUsable(const std::shared_ptr<grpc::ServerCredentials>& credentials) {
  grpc::ServerBuilder builder;
  builder.AddListeningPort(fmt::format("unix-abstract:shardkeep-{:x}", RandomId()), credentials);
  const std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  return builder.BuildAndStart() != nullptr;
}

void Configure(grpc::ServerBuilder& builder, const ListenOptions& options) {
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // gRPC would inflate a message before it checked that limit.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Every connection, even an idle one, holds a buffer of this size, and a job has one for each
  // rank. The default is 4 MiB.
  builder.AddChannelArgument(GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, 64 * 1024);
  // A connection with no call holds a descriptor for nothing. Its client dials again when it has
  // one.
  const auto unused_ms = static_cast<int>(absl::ToInt64Milliseconds(options.unused_limit));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, unused_ms);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, unused_ms / 2);
  // Notice hosts that vanish, and let clients do the same.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
}

int ThreadsForCores() {
  return static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 2U, 16U));
}

class GrpcListener final : public Listener {
 public:
  GrpcListener(const ListenOptions& options, std::unique_ptr<Acceptor> acceptor)
      : idle_limit_(options.idle_limit),
        acceptor_(std::move(acceptor)),
        data_(options.max_streams + kSpareDataThreads, options.max_streams) {}

  ~GrpcListener() override {
    acceptor_->Stop();
    if (lobby_) lobby_->Stop();
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
    keep_ = nullptr;
    calls_gone_.get_future().wait();
    if (queue_) queue_->Shutdown();
    pollers_.clear();
    server_ = nullptr;
  }

  absl::Status Listen(const ListenOptions& options) {
    static std::once_flag once;
    std::call_once(once, [] {
      SetUpGrpc();
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    });
    grpc::ServerBuilder builder;
    Configure(builder, options);
    ASSIGN_OR_RETURN(const auto credentials, Credentials(options));
    if (!options.tls_cert_file.empty() && !AreUsable(credentials)) {
      return InvalidArgument(
          "cannot listen on {}: the TLS key is not the certificate's, or a PEM file is malformed",
          Quote(options.address));
    }
    door_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
    for (const auto* descriptor : AllServices()) {
      builder.RegisterService(&services_.emplace_back(*descriptor));
    }
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    for (int i = 0; i < ThreadsForCores(); ++i) {
      pollers_.emplace_back([this] { RunCompletions(); });
    }
    if (!server_) return absl::InternalError("cannot start gRPC");
    server_->GetHealthCheckService()->SetServingStatus(false);
    if (options.direct && !options.address.starts_with("unix:"))
      RETURN_IF_ERROR(OpenLobby(options));
    ticker_.emplace(kTickEvery, [this] {
      for (Lane* lane : lanes_) lane->Tick(idle_limit_);
      if (lobby_) lobby_->Tick();
    });
    acceptor_->Start([this](int socket) { lobby_ ? lobby_->Take(socket) : HandToGrpc(socket); });
    return absl::OkStatus();
  }

  void Serve(const Roles& roles, const Access& access) override {
    serving_.emplace(Serving{roles, access});
    if (lobby_) venue_.emplace(DirectCall::Venue{*serving_, methods_, data_, *lobby_, idle_limit_});
    is_serving_ = true;
    for (RawService& service : services_) {
      for (int i = 0; i < kOffers * service.descriptor().method_count(); ++i) {
        Offer(service, i / kOffers, keep_);
      }
    }
    server_->GetHealthCheckService()->SetServingStatus(true);
  }

  const std::string& address() const override { return acceptor_->address(); }
  bool has_direct_channel() const override { return lobby_ != nullptr; }
  const Counter& refused_connections() const override { return acceptor_->refused(); }
  void AnnounceShutdown() override { server_->GetHealthCheckService()->Shutdown(); }

 private:
  void HandToGrpc(int socket) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection{.fd =
                                                                                           socket};
    door_->HandleNewConnection(&connection);
  }

  absl::Status OpenLobby(const ListenOptions& options) {
    Lobby::Options lobby{.unused_limit = options.unused_limit};
    if (!options.tls_cert_file.empty()) {
      const absl::StatusOr<TlsContext> tls = TlsContext::ForServer(
          {options.tls_client_ca_file, options.tls_cert_file, options.tls_key_file});
      if (!tls.ok()) {  // gRPC has taken the same files, and is enough.
        Log(Level::kWarning, "serving without the direct channel", {{"error", tls.status()}});
        return absl::OkStatus();
      }
      lobby.tls = *tls;
    }
    lobby.to_grpc = [this](int socket) { HandToGrpc(socket); };
    lobby.begin_call = [this](const std::shared_ptr<DirectLine>& line,
                              const v1::DirectCall& asked) {
      if (!is_serving_) return lobby_->Return(line, /*for_another_call=*/false);
      DirectCall::Begin(*venue_, line, asked, keep_);
    };
    ASSIGN_OR_RETURN(lobby_, Lobby::Open(std::move(lobby), ThreadsForCores()));
    return absl::OkStatus();
  }

  void RunCompletions() {
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
      (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
    }
  }

  void Offer(RawService& service, int index, const std::shared_ptr<const void>& keep) {
    const Method& method = methods_.at(service.descriptor().method(index)->full_name());
    Lane& lane = *lanes_.at(static_cast<size_t>(method.traffic));
    std::make_shared<Call>(method, lane, *serving_, keep)
        ->Await(
            [&](grpc::ServerContext* context, Call::Stream* stream, void* tag) {
              service.RequestAsyncBidiStreaming(index, context, stream, queue_.get(), queue_.get(),
                                                tag);
            },
            [this, &service, index, keep] { Offer(service, index, keep); });
  }

  const absl::Duration idle_limit_;
  std::optional<Serving> serving_;
  std::optional<DirectCall::Venue> venue_;
  std::atomic<bool> is_serving_ = false;
  const Methods methods_ = AllMethods();
  const std::unique_ptr<Acceptor> acceptor_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> door_;
  std::promise<void> calls_gone_;
  // Every call holds a copy.
  std::shared_ptr<const void> keep_{nullptr, [this](const void*) { calls_gone_.set_value(); }};
  std::deque<RawService> services_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Lobby> lobby_;  // Null without the direct channel.
  Lane saves_{kPlanningThreads, Lane::kUnlimited};
  Lane loads_{kPlanningThreads, Lane::kUnlimited};
  Lane changes_{kChangeThreads, Lane::kUnlimited};
  Lane data_;
  Lane long_work_{kLongCalls, kLongCalls};
  Lane heartbeats_{1, Lane::kUnlimited};
  Lane queries_{kQueryThreads, Lane::kUnlimited};
  // By Traffic.
  const std::array<Lane*, 7> lanes_ = {&saves_,     &loads_,      &changes_, &data_,
                                       &long_work_, &heartbeats_, &queries_};
  std::optional<Periodic> ticker_;
  std::vector<std::jthread> pollers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(const ListenOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Acceptor> acceptor, Acceptor::Bind(options.address));
  auto listener = std::make_unique<GrpcListener>(options, std::move(acceptor));
  RETURN_IF_ERROR(listener->Listen(options));
  return listener;
}

}  // namespace shardkeep::server
