// Random shapes and tilings, and a slow but obvious way to index them.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/box.h"
#include "tests/support/checks.h"

namespace shardkeep {

// 0 to 5 dimensions, now and then with no elements.
inline Dims RandomShape(Random& random) {
  Dims shape(random.Between(0, 5));
  for (int64_t& size : shape) size = random.OneIn(25) ? 0 : random.Between(1, 6);
  return shape;
}

inline Box RandomBox(Random& random, const Dims& shape) {
  Box box = Box::Whole(shape);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 0 || random.OneIn(3)) continue;
    box.offsets[dim] = random.Between(0, shape[dim] - 1);
    box.sizes[dim] = random.Between(1, shape[dim] - box.offsets[dim]);
  }
  return box;
}

// Uneven boxes in no order. Some are empty.
inline std::vector<Box> RandomTiling(Random& random, const Dims& shape) {
  std::vector<Box> boxes = {Box::Whole(shape)};
  for (int cuts = shape.empty() ? 0 : random.Between(0, 12); cuts > 0; --cuts) {
    Box& cut = boxes[random.Next() % boxes.size()];
    const size_t dim = random.Next() % shape.size();
    Box rest = cut;
    cut.sizes[dim] = random.Between(0, cut.sizes[dim]);
    rest.offsets[dim] += cut.sizes[dim];
    rest.sizes[dim] -= cut.sizes[dim];
    boxes.push_back(rest);
  }
  return boxes;
}

// The row-major positions in the tensor of a box's elements, in the box's row-major order.
inline std::vector<int64_t> PositionsOf(const Box& box, const Dims& shape) {
  std::vector<int64_t> positions = {0};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    for (const int64_t outer : std::exchange(positions, {})) {
      for (int64_t i = box.offsets[dim]; i < box.end(dim); ++i) {
        positions.push_back(outer * shape[dim] + i);
      }
    }
  }
  return positions;
}

inline std::string Slice(std::string_view tensor, const Dims& shape, int64_t element_bytes,
                         const Box& box) {
  std::string bytes;
  for (const int64_t position : PositionsOf(box, shape)) {
    bytes += tensor.substr(position * element_bytes, element_bytes);
  }
  return bytes;
}

inline std::string RandomBytes(Random& random, size_t count) {
  std::string bytes((count + 7) / 8 * 8, '\0');
  for (size_t i = 0; i < count; i += 8) {
    const uint64_t word = random.Next();
    std::memcpy(&bytes[i], &word, 8);
  }
  bytes.resize(count);
  return bytes;
}

}  // namespace shardkeep
