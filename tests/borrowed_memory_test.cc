// No call returns while gRPC can still read the caller's memory. The server is a process of its
// own, so that it can be frozen.
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/time/clock.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "shardkeep/client.h"
#include "tests/support/checks.h"

namespace shardkeep {
namespace {

class ServerProcess {
 public:
  ServerProcess() {
    std::filesystem::create_directory(root_);
    std::vector<std::string> words = {
        SHARDKEEP_SERVER, "--data-dir",      root_ / "data",   "--listen",    "127.0.0.1:0",
        "--address-file", root_ / "address", "--no-same-host", "--log-level", "error"};
    std::vector<char*> argv(words.size() + 1);
    std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
    CHECK(posix_spawn(&pid_, argv[0], nullptr, nullptr, argv.data(), environ) == 0);
    while (!(std::ifstream(root_ / "address") >> address_)) absl::SleepFor(absl::Milliseconds(5));
  }
  ~ServerProcess() {
    Signal(SIGKILL);
    waitpid(pid_, nullptr, 0);
    std::filesystem::remove_all(root_);
  }

  const std::string& address() const { return address_; }
  void Signal(int number) const { kill(pid_, number); }
  void Freeze() const {
    Signal(SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }

 private:
  const std::filesystem::path root_ =
      fmt::format("{}shardkeep-{:x}", testing::TempDir(), RandomId());
  pid_t pid_ = 0;
  std::string address_;
};

// With the least room there is, the next write to each of the server's sockets is sure to stick.
void ShrinkSendBuffers() {
  for (const auto& open : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int least = 0;
    setsockopt(std::stoi(open.path().filename()), SOL_SOCKET, SO_SNDBUF, &least, sizeof least);
  }
}

int64_t CountSockets() {
  return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/fd"),
                               [](const auto& open) { return open.is_socket(); });
}

// AddressSanitizer sees gRPC read the freed tensor. Without it, the open connection gives that
// away.
TEST(BorrowedMemory, ASaveToAFrozenServerLetsGoOfItsTensorBeforeItReturns) {
  constexpr int64_t kBytes = 32 * kMiB;
  const ServerProcess server;
  const Client client = Must(Client::Create({.address = server.address(), .streams = 1}));
  ASSERT_OK(client.Ping());
  const int64_t control_sockets = CountSockets();

  auto tensor = std::make_unique<std::byte[]>(2 * kBytes);
  std::vector<SaveEntry> state = {
      SaveEntry::Tensor("before", DType::kUint8, {kBytes}, tensor.get()),
      SaveEntry::Tensor("freeze", DType::kUint8, {1}, nullptr),
      SaveEntry::Tensor("after", DType::kUint8, {kBytes}, tensor.get() + kBytes)};
  std::atomic<absl::Time> frozen_at = absl::InfiniteFuture();
  state[1].shards[0].fetch = [&](const Box&, MutableBytes out) {
    out[0] = {};
    absl::SleepFor(absl::Milliseconds(200));  // For the server to confirm what it has been sent.
    server.Freeze();
    ShrinkSendBuffers();
    frozen_at = absl::Now();
    return absl::OkStatus();
  };
  const CallOptions call{.keep_going = [&](int64_t) {
    return absl::Now() < frozen_at.load() + absl::Milliseconds(300);
  }};
  EXPECT_THAT(client.Save("run/a", state, {.call = call}), Fails(absl::StatusCode::kCancelled, ""));
  for (int i = 0; i < 200 && CountSockets() > control_sockets; ++i)
    absl::SleepFor(absl::Milliseconds(10));
  EXPECT_EQ(CountSockets(), control_sockets);

  tensor = nullptr;
  server.Signal(SIGCONT);
  const SaveEntry value = SaveEntry::Value("step", "1");
  for (int i = 0; i < 20; ++i) {
    EXPECT_OK(client.Save(fmt::format("run/{}", i), {&value, 1}));
    absl::SleepFor(absl::Milliseconds(20));
  }
}

}  // namespace
}  // namespace shardkeep
