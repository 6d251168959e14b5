// Assertions on statuses, and the seeds of randomised tests.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string>

#include "common/status.h"

#define EXPECT_OK(expr) EXPECT_EQ(::shardkeep::StatusOf(expr), absl::OkStatus())
#define ASSERT_OK(expr) ASSERT_EQ(::shardkeep::StatusOf(expr), absl::OkStatus())

namespace shardkeep {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename Value>
absl::Status StatusOf(const absl::StatusOr<Value>& result) {
  return result.status();
}

// The value, or else the test ends.
template <typename Value>
Value Must(absl::StatusOr<Value> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline bool Is(const absl::Status& status, absl::StatusCode code) { return status.code() == code; }
inline bool Is(const absl::Status& status, Reason reason) {
  return GetErrorInfo(status).reason == reason;
}

// `kind` is a status code or a Reason. The message contains `text`.
MATCHER_P2(Fails, kind, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return !status.ok() && Is(status, kind) && Message(status).find(text) != std::string::npos;
}

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t Next() { return engine_(); }
  // From `low` to `high`, both included. The same on every platform.
  int64_t Between(int64_t low, int64_t high) { return low + Next() % (high - low + 1); }
  bool OneIn(int count) { return Next() % count == 0; }

 private:
  std::mt19937_64 engine_;
};

inline bool Soaking() { return std::getenv("SHARDKEEP_SOAK") != nullptr; }

// Runs `test` with the first `count` seeds, or with twenty times as many fresh ones when soaking.
// SHARDKEEP_SEED picks the one that a failure printed.
template <typename Test>
void ForSeeds(uint64_t count, const Test& test) {
  uint64_t first = Soaking() ? std::random_device()() : 1;
  if (Soaking()) count *= 20;
  if (const char* chosen = std::getenv("SHARDKEEP_SEED")) {
    first = std::stoull(chosen);
    count = 1;
  }
  for (uint64_t seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("SHARDKEEP_SEED=" + std::to_string(seed));
    Random random(seed);
    try {
      test(random);
    } catch (const std::runtime_error& error) {
      ADD_FAILURE() << error.what();
    }
  }
}

}  // namespace shardkeep
