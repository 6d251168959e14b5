#include "common/strided.h"

#include <cstring>
#include <type_traits>

namespace shardkeep {

// A region as contiguous runs of equal length, repeated by as few nested loops as will do.
struct Strides::Runs {
  int64_t start_bytes = 0;
  int64_t run_bytes = 0;
  Dims counts;  // Innermost loop first.
  Dims steps_bytes;

  // Calls copy(tensor offset, dense offset, length) for each run. The common short lengths are
  // passed as constants, so that their memcpy becomes one move.
  template <typename Copy>
  void ForEach(const Copy& copy) const {
    switch (run_bytes) {
      case 1:
        return Loop(std::integral_constant<int64_t, 1>(), copy);
      case 2:
        return Loop(std::integral_constant<int64_t, 2>(), copy);
      case 4:
        return Loop(std::integral_constant<int64_t, 4>(), copy);
      case 8:
        return Loop(std::integral_constant<int64_t, 8>(), copy);
      default:
        return Loop(run_bytes, copy);
    }
  }

  template <typename Length, typename Copy>
  void Loop(Length length, Copy copy) const {
    const int64_t count = counts.empty() ? 1 : counts[0];
    const int64_t step = counts.empty() ? 0 : steps_bytes[0];
    Dims index(counts.size(), 0);
    int64_t row = start_bytes;
    for (int64_t dense = 0;;) {
      for (int64_t i = 0; i < count; ++i, dense += length) copy(row + i * step, dense, length);
      size_t loop = 1;
      for (; loop < counts.size() && ++index[loop] == counts[loop]; ++loop) {
        row -= (counts[loop] - 1) * steps_bytes[loop];
        index[loop] = 0;
      }
      if (loop >= counts.size()) return;
      row += steps_bytes[loop];
    }
  }
};

Strides::Strides(const Dims& sizes, int64_t element_bytes, const Dims& strides_bytes)
    : element_bytes_(element_bytes), strides_bytes_(strides_bytes) {
  if (!strides_bytes_.empty()) return;
  strides_bytes_.resize(sizes.size());
  int64_t stride = element_bytes;
  for (size_t d = sizes.size(); d-- > 0; stride *= sizes[d]) strides_bytes_[d] = stride;
}

Strides::Runs Strides::Coalesce(const Box& region) const {
  Runs runs;
  runs.run_bytes = element_bytes_;
  for (size_t d = region.ndim(); d-- > 0;) {
    const int64_t size = region.sizes[d];
    const int64_t stride = strides_bytes_[d];
    runs.start_bytes += region.offsets[d] * stride;
    if (size == 1) continue;
    if (runs.counts.empty() && stride == runs.run_bytes) {
      runs.run_bytes *= size;
    } else if (!runs.counts.empty() && stride == runs.counts.back() * runs.steps_bytes.back()) {
      runs.counts.back() *= size;
    } else {
      runs.counts.push_back(size);
      runs.steps_bytes.push_back(stride);
    }
  }
  return runs;
}

std::optional<int64_t> Strides::DenseOffset(const Box& region) const {
  const Runs runs = Coalesce(region);
  return runs.counts.empty() ? std::optional(runs.start_bytes) : std::nullopt;
}

void Strides::Gather(const std::byte* tensor, const Box& region, std::byte* dense) const {
  if (region.empty()) return;
  Coalesce(region).ForEach([=](int64_t from, int64_t to, int64_t length) {
    std::memcpy(dense + to, tensor + from, length);
  });
}

void Strides::Scatter(const std::byte* dense, const Box& region, std::byte* tensor) const {
  if (region.empty()) return;
  Coalesce(region).ForEach([=](int64_t to, int64_t from, int64_t length) {
    std::memcpy(tensor + to, dense + from, length);
  });
}

}  // namespace shardkeep
