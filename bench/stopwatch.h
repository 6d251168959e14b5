// Times a piece of work.
#pragma once

#include <chrono>

namespace shardkeep {

double Seconds(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace shardkeep
