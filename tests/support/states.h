// The plain in-memory model that checkpoints are compared with.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "shardkeep/client.h"

namespace shardkeep::server {

struct Store;

struct Tensor {
  DType dtype = DType::kUint8;
  Dims shape;
  std::string bytes;

  friend bool operator==(const Tensor&, const Tensor&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Tensor& tensor);
};

using State = std::map<std::string, Tensor>;
// By RUN/NAME.
using States = std::map<std::string, State>;

// Bytes that depend only on the seed.
Tensor Noise(uint64_t seed, int64_t bytes = 1000);
// Keys "t0", "t1"... with one Noise for each seed.
State NoisyState(const std::vector<uint64_t>& seeds, int64_t bytes = 1000);

// Borrows the state.
std::vector<SaveEntry> Whole(const State& state);
// One of `world_size` even slices of each tensor's first dimension.
std::vector<SaveEntry> RowsOf(const State& state, int rank, int world_size);

absl::StatusOr<State> ReadState(Checkpoint& checkpoint);
absl::StatusOr<State> ReadState(const Client& client, const std::string& name,
                                const Member& member = {});

// Without a server. They expect tensors that are cut along their first dimension only.
absl::StatusOr<State> ReadState(Store& store, const std::string& name);
absl::StatusOr<std::vector<std::string>> AllNames(Store& store);
// Also has each RUN/TAG, and for each label "RUN/NAME LABEL" with the value as its one key.
absl::StatusOr<States> ReadAll(Store& store);

// Runs each rank on a thread of its own.
std::vector<absl::Status> OnRanks(int world_size, const std::function<absl::Status(int)>& run);

}  // namespace shardkeep::server
