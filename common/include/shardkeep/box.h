// Rectangular regions of N-dimensional tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"

namespace shardkeep {

// One number per dimension, outermost first. Empty for a 0-dimensional tensor.
using Dims = absl::InlinedVector<int64_t, 4>;

// The elements from `offsets` up to `offsets + sizes`. A 0-dimensional box holds one element.
//
// The operations expect boxes of equal dimension that lie inside a tensor whose size fits in 63
// bits. Boxes from outside the process are checked for that on arrival.
struct Box {
  Dims offsets;
  Dims sizes;

  // The box that covers all of a tensor.
  static Box Whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  size_t ndim() const { return sizes.size(); }
  int64_t end(size_t dim) const { return offsets[dim] + sizes[dim]; }
  bool empty() const;
  int64_t elements() const;
  bool Contains(const Box& other) const;

  // This box, with its offsets counted from the first element of `outer`.
  Box RelativeTo(const Box& outer) const;

  // In slice notation, such as "[0:4, 8:16]".
  std::string ToString() const;

  friend bool operator==(const Box&, const Box&) = default;
};

// The elements that both boxes hold, or nothing if there are none.
std::optional<Box> Intersect(const Box& a, const Box& b);

// Such as "[4, 16]".
std::string ShapeToString(const Dims& shape);

}  // namespace shardkeep
