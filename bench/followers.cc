// Followers of the run "run", each a thread with a client and a connection of its own.
// Usage: bench-followers ADDRESS FOLLOWERS COMMITS
//
// Prints a line once all have taken their place. After that many commits, it prints a line for each
// commit, with the seconds from the time stamped on it until each follower had heard of it.
#include <iostream>
#include <latch>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/status.h"
#include "shardkeep/client.h"

namespace shardkeep {
namespace {

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) std::cerr << result.status() << '\n';
  CHECK(result.ok());
  return *std::move(result);
}

void Run(const std::string& address, int followers, int commits) {
  std::vector<std::vector<double>> delays(commits, std::vector<double>(followers));
  std::latch placed(followers);
  {
    std::vector<std::jthread> threads;
    threads.reserve(followers);
    for (int index = 0; index < followers; ++index) {
      threads.emplace_back([&, index] {
        const std::unique_ptr<Follower> follower =
            Must(Must(Client::Create({.address = address})).Follow("run"));
        placed.count_down();
        for (std::vector<double>& row : delays) {
          const std::optional<CheckpointInfo> info = Must(follower->Next());
          CHECK(info.has_value());
          row[index] = absl::ToDoubleSeconds(absl::Now() - info->commit_time);
        }
      });
    }
    placed.wait();
    std::cout << "ready\n" << std::flush;
  }
  for (const std::vector<double>& row : delays) {
    for (const double seconds : row) std::cout << seconds << ' ';
    std::cout << '\n';
  }
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  shardkeep::Run(argv[1], std::stoi(argv[2]), std::stoi(argv[3]));
}
