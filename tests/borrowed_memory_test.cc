// No call returns while gRPC can still read the caller's memory. The server is a process of its
// own, so that it can be frozen.
#include <spawn.h>
#include <sys/mman.h>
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

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace shardkeep {
namespace {

class ServerProcess {
 public:
  explicit ServerProcess(bool direct) {
    std::filesystem::create_directory(root_);
    std::vector<std::string> words = {
        SHARDKEEP_SERVER, "--data-dir",      root_ / "data",   "--listen",    "127.0.0.1:0",
        "--address-file", root_ / "address", "--no-same-host", "--log-level", "error"};
    if (!direct) words.emplace_back("--no-direct");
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

// Memory that shows whether anything has read it since it was freed, with or without a sanitizer.
class WatchedMemory {
 public:
  explicit WatchedMemory(size_t bytes)
      : bytes_(static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
               bytes) {}
  ~WatchedMemory() {
    ASAN_UNPOISON_MEMORY_REGION(bytes_.data(), bytes_.size());
    munmap(bytes_.data(), bytes_.size());
  }

  const std::byte* data() const { return bytes_.data(); }
  void Free() {
    madvise(bytes_.data(), bytes_.size(), MADV_DONTNEED);
    ASAN_POISON_MEMORY_REGION(bytes_.data(), bytes_.size());
  }
  int64_t PagesTouched() const {
    std::vector<unsigned char> resident(bytes_.size() / getpagesize());
    CHECK(mincore(bytes_.data(), bytes_.size(), resident.data()) == 0);
    return std::ranges::count(resident, 1);
  }

 private:
  const MutableBytes bytes_;
};

// The parameter says whether there is a direct channel.
using BorrowedMemory = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Each, BorrowedMemory, testing::Bool());

TEST_P(BorrowedMemory, ASaveToAFrozenServerLetsGoOfItsTensorBeforeItReturns) {
  constexpr int64_t kBytes = 32 * kMiB;
  const ServerProcess server(GetParam());
  const Client client = Must(Client::Create({.address = server.address(), .streams = 1}));
  WatchedMemory tensor(2 * kBytes);
  std::vector<SaveEntry> state = {
      SaveEntry::Tensor("before", DType::kUint8, {kBytes}, tensor.data()),
      SaveEntry::Tensor("freeze", DType::kUint8, {1}, nullptr),
      SaveEntry::Tensor("after", DType::kUint8, {kBytes}, tensor.data() + kBytes)};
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

  tensor.Free();
  server.Signal(SIGCONT);
  const SaveEntry value = SaveEntry::Value("step", "1");
  for (int i = 0; i < 20; ++i) {
    EXPECT_OK(client.Save(fmt::format("run/{}", i), {&value, 1}));
    absl::SleepFor(absl::Milliseconds(20));
  }
  EXPECT_EQ(tensor.PagesTouched(), 0);
}

}  // namespace
}  // namespace shardkeep
