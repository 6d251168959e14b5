#include "tests/support/test_server.h"

#include <filesystem>

#include "server/base/logging.h"
#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/simulated_env.h"

namespace shardkeep::server {
namespace {

[[maybe_unused]] const bool kQuiet = [] {
  if (std::getenv("SHARDKEEP_TEST_LOG") == nullptr) ConfigureLogging(Level::kOff, false);
  return true;
}();

}  // namespace

TestServer::TestServer(ServerOptions options) : options_(std::move(options)) {
  options_.store.directory = fmt::format("{}shardkeep-{:x}", testing::TempDir(), RandomId());
  std::filesystem::create_directory(directory());
  Start();
}

TestServer::TestServer(SimulatedDisk& disk, ServerOptions options)
    : options_(std::move(options)), env_(UseDisk(disk, options_.store)) {
  Start();
}

TestServer::~TestServer() {
  server_ = nullptr;
  if (!env_) std::filesystem::remove_all(directory());
}

void TestServer::Start() {
  options_.store.clock = &clock_;
  options_.listen.address = "127.0.0.1:0";
  Restart();
  options_.listen.address = server_->address();
  client_ = Must(Client::Create({.address = address(), .connect_timeout = absl::Seconds(60)}));
}

void TestServer::Restart() {
  server_ = nullptr;
  server_ = Must(Server::Start(options_));
}

CollectResult TestServer::CollectAll() {
  clock_.Skip(options_.store.lease + absl::Seconds(1));
  return Must(admin().Collect());
}

int64_t TestServer::PackBytes() const {
  int64_t bytes = 0;
  for (const FileInfo& pack : Must(store().blobs->List("packs"))) bytes += pack.size_bytes;
  return bytes;
}

absl::StatusOr<OpenedDisk> OpenedDisk::Open(SimulatedDisk& disk, StoreOptions options) {
  OpenedDisk opened{.env = UseDisk(disk, options)};
  ASSIGN_OR_RETURN(opened.store, Store::Open(options));
  return opened;
}

}  // namespace shardkeep::server
