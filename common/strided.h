// Copying between strided memory and dense row-major bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "shardkeep/box.h"

namespace shardkeep {

// How a tensor's elements lie in memory, relative to its first. Strides may be 0 or negative.
class Strides {
 public:
  // Empty `strides_bytes` means dense and row-major for `sizes`.
  Strides(const Dims& sizes, int64_t element_bytes, const Dims& strides_bytes = {});

  // Where `region` starts, if its elements lie in row-major order with no gaps.
  std::optional<int64_t> DenseOffset(const Box& region) const;

  // Copy `region` of the tensor at `tensor` to or from dense row-major bytes.
  void Gather(const std::byte* tensor, const Box& region, std::byte* dense) const;
  void Scatter(const std::byte* dense, const Box& region, std::byte* tensor) const;

 private:
  struct Runs;
  Runs Coalesce(const Box& region) const;

  int64_t element_bytes_;
  Dims strides_bytes_;
};

}  // namespace shardkeep
