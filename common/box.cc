#include "shardkeep/box.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shardkeep {

bool Box::empty() const { return std::ranges::find(sizes, 0) != sizes.end(); }

int64_t Box::elements() const {
  if (empty()) return 0;  // The other sizes of an empty box may overflow when multiplied.
  int64_t product = 1;
  for (const int64_t size : sizes) product *= size;
  return product;
}

bool Box::Contains(const Box& other) const {
  for (size_t d = 0; d < ndim(); ++d) {
    if (other.offsets[d] < offsets[d] || other.end(d) > end(d)) return false;
  }
  return true;
}

Box Box::RelativeTo(const Box& outer) const {
  Box relative = *this;
  for (size_t d = 0; d < ndim(); ++d) relative.offsets[d] -= outer.offsets[d];
  return relative;
}

std::string Box::ToString() const {
  std::string out = "[";
  for (size_t d = 0; d < ndim(); ++d) {
    absl::StrAppend(&out, d == 0 ? "" : ", ", offsets[d], ":", end(d));
  }
  return out + "]";
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box common;
  for (size_t d = 0; d < a.ndim(); ++d) {
    const int64_t begin = std::max(a.offsets[d], b.offsets[d]);
    const int64_t end = std::min(a.end(d), b.end(d));
    if (begin >= end) return std::nullopt;
    common.offsets.push_back(begin);
    common.sizes.push_back(end - begin);
  }
  return common;
}

std::string ShapeToString(const Dims& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace shardkeep
