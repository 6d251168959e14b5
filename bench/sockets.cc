// The limit for a save or a load over TCP: one GiB between two processes on plain sockets, with a
// digest of every piece wherever Shardkeep must have one, and nothing else.
// Usage: bench-sockets save|cold|warm FILE. Prints the seconds, the CPU seconds of both ends, and
// those of the server alone.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <thread>
#include <vector>

#include "bench/stopwatch.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/owned_fd.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr int kStreams = 4;
constexpr int64_t kShareBytes = kGiB / kStreams;

void OnStreams(const std::function<void(int stream)>& work) {
  std::vector<std::jthread> threads(kStreams);
  for (int stream = 0; stream < kStreams; ++stream) threads[stream] = std::jthread(work, stream);
}

double CpuSeconds(int who) {
  rusage used{};
  getrusage(who, &used);
  return used.ru_utime.tv_sec + used.ru_stime.tv_sec +
         (used.ru_utime.tv_usec + used.ru_stime.tv_usec) / 1e6;
}

void SendPiece(const OwnedFd& connection, const std::byte* piece) {
  CHECK(write(connection.number(), piece, kPieceBytes) == kPieceBytes);
}

void ReceivePiece(const OwnedFd& connection, std::byte* piece) {
  Hasher hasher;
  for (MutableBytes left(piece, kPieceBytes); !left.empty();) {
    const ssize_t got =
        read(connection.number(), left.data(), std::min(left.size(), kHashedAtOnceBytes));
    CHECK(got > 0);
    hasher.Add(std::exchange(left, left.subspan(got)).first(got));
  }
  hasher.Finish();
}

// As in Shardkeep, each stream has a file, and only a warm load goes through the page cache.
void Serve(const std::string& mode, const std::string& path, const OwnedFd& connection) {
  const int flags = mode == "save" ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY;
  const OwnedFd file(open(path.c_str(), flags | (mode == "warm" ? 0 : O_DIRECT), 0600));
  const HugePages piece = AllocateHugePages(kPieceBytes);
  for (off_t at = 0; at < kShareBytes;) {
    if (mode == "warm") {
      CHECK(sendfile(connection.number(), file.number(), &at, kShareBytes - at) > 0);
      continue;
    }
    if (mode == "save") {
      ReceivePiece(connection, piece.get());
      CHECK(write(file.number(), piece.get(), kPieceBytes) == kPieceBytes);
    } else {
      CHECK(read(file.number(), piece.get(), kPieceBytes) == kPieceBytes);
      SendPiece(connection, piece.get());
    }
    at += kPieceBytes;
  }
  if (mode == "save")
    CHECK(fdatasync(file.number()) == 0 && write(connection.number(), "", 1) == 1);
}

void Train(bool saving, std::byte* share, const OwnedFd& connection) {
  for (std::byte* piece = share; piece < share + kShareBytes; piece += kPieceBytes) {
    if (saving) Digest::Of({piece, kPieceBytes});
    saving ? SendPiece(connection, piece) : ReceivePiece(connection, piece);
  }
  char synced = 0;
  if (saving) CHECK(read(connection.number(), &synced, 1) == 1);
}

void Run(const std::string& mode, const std::string& path) {
  const OwnedFd listener(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  CHECK(bind(listener.number(), name, size) == 0 && listen(listener.number(), kStreams) == 0 &&
        getsockname(listener.number(), name, &size) == 0);
  if (fork() == 0) {
    OnStreams([&](int stream) {
      Serve(mode, path + std::to_string(stream),
            OwnedFd(accept(listener.number(), nullptr, nullptr)));
    });
    _exit(0);
  }
  const HugePages state = AllocateHugePages(kGiB);
  auto* words = reinterpret_cast<uint64_t*>(state.get());
  for (uint64_t i = 0, salt = RandomId(); i < kGiB / 8; ++i)
    words[i] = (i ^ salt) * 0x9e3779b97f4a7c15;

  const double before = CpuSeconds(RUSAGE_SELF);
  const double seconds = Seconds([&] {
    OnStreams([&](int stream) {
      const OwnedFd connection(socket(AF_INET, SOCK_STREAM, 0));
      CHECK(connect(connection.number(), name, size) == 0);
      Train(mode == "save", state.get() + stream * kShareBytes, connection);
    });
  });
  const double client = CpuSeconds(RUSAGE_SELF) - before;
  int status = 0;
  CHECK(wait(&status) > 0 && status == 0);
  const double server = CpuSeconds(RUSAGE_CHILDREN);
  std::cout << seconds << ' ' << client + server << ' ' << server;
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  shardkeep::Run(argv[1], argv[2]);
}
