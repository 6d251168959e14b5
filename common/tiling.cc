#include "common/tiling.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

using Boxes = std::span<const Box* const>;

// Whether the boxes form slabs that tile dimension `dim`, each of which does the same in the next.
bool AreNestedSlabs(const Dims& shape, Boxes boxes, size_t dim) {
  if (dim == shape.size()) return boxes.size() == 1;
  int64_t covered = 0;
  while (!boxes.empty()) {
    const Box& first = *boxes.front();
    size_t count = 1;
    while (count < boxes.size() && boxes[count]->offsets[dim] == first.offsets[dim] &&
           boxes[count]->sizes[dim] == first.sizes[dim]) {
      ++count;
    }
    if (first.offsets[dim] != covered || !AreNestedSlabs(shape, boxes.first(count), dim + 1)) {
      return false;
    }
    covered = first.end(dim);
    boxes = boxes.subspan(count);
  }
  return covered == shape[dim];
}

// A region still to be judged, and the boxes that reach into it.
struct Cell {
  Box region;
  std::vector<size_t> boxes;
};

struct Plane {
  size_t dim = 0;
  int64_t position = 0;
};

// The median box edge inside the cell, in the dimension where that divides the boxes best. At least
// one box does not contain the cell, so there is such an edge.
Plane ChoosePlane(const Cell& cell, Boxes boxes) {
  Plane best;
  size_t best_cost = SIZE_MAX;
  std::vector<int64_t> edges;
  for (size_t d = 0; d < cell.region.ndim(); ++d) {
    edges.clear();
    for (const size_t i : cell.boxes) {
      if (boxes[i]->offsets[d] > cell.region.offsets[d]) edges.push_back(boxes[i]->offsets[d]);
      if (boxes[i]->end(d) < cell.region.end(d)) edges.push_back(boxes[i]->end(d));
    }
    if (edges.empty()) continue;
    const auto median = edges.begin() + std::ssize(edges) / 2;
    std::ranges::nth_element(edges, median);
    size_t below = 0;
    size_t above = 0;
    for (const size_t i : cell.boxes) {
      below += boxes[i]->offsets[d] < *median ? 1 : 0;
      above += boxes[i]->end(d) > *median ? 1 : 0;
    }
    if (const size_t cost = below * below + above * above; cost < best_cost) {
      best = {d, *median};
      best_cost = cost;
    }
  }
  return best;
}

Cell Half(const Cell& cell, Boxes boxes, size_t dim, int64_t begin, int64_t end) {
  Cell half{cell.region, {}};
  half.region.offsets[dim] = begin;
  half.region.sizes[dim] = end - begin;
  for (const size_t i : cell.boxes) {
    if (boxes[i]->offsets[dim] < end && boxes[i]->end(dim) > begin) half.boxes.push_back(i);
  }
  return half;
}

}  // namespace

bool TileOrder(const Box& a, const Box& b) {
  for (size_t d = 0; d < a.ndim(); ++d) {
    if (a.offsets[d] != b.offsets[d]) return a.offsets[d] < b.offsets[d];
    if (a.sizes[d] != b.sizes[d]) return a.sizes[d] < b.sizes[d];
  }
  return false;
}

absl::StatusOr<std::optional<TilingFault>> FindTilingFault(const Dims& shape, Boxes boxes) {
  const Box whole = Box::Whole(shape);
  if (whole.empty() || AreNestedSlabs(shape, boxes, 0)) return std::nullopt;

  // Halve the tensor along box edges until each cell is empty or inside a box.
  std::vector<Cell> cells = {{whole, std::vector<size_t>(boxes.size())}};
  std::iota(cells[0].boxes.begin(), cells[0].boxes.end(), 0);
  const int64_t max_steps = 4096 + 256 * std::ssize(boxes);
  for (size_t steps = 0; !cells.empty();) {
    const Cell cell = std::move(cells.back());
    cells.pop_back();
    if (cell.boxes.empty()) return TilingFault{cell.region};
    steps += cell.boxes.size();
    RETURN_IF_ERROR(CheckLimit("steps to check how the shards fit together", steps, max_steps));

    const auto cover =
        std::ranges::find_if(cell.boxes, [&](size_t i) { return boxes[i]->Contains(cell.region); });
    if (cover != cell.boxes.end()) {
      if (cell.boxes.size() == 1) continue;
      const size_t other = cell.boxes[cover == cell.boxes.begin() ? 1 : 0];
      return TilingFault{Intersect(*boxes[*cover], *boxes[other]).value_or(cell.region),
                         std::pair(std::min(*cover, other), std::max(*cover, other))};
    }
    const auto [dim, position] = ChoosePlane(cell, boxes);
    cells.push_back(Half(cell, boxes, dim, position, cell.region.end(dim)));
    cells.push_back(Half(cell, boxes, dim, cell.region.offsets[dim], position));
  }
  return std::nullopt;
}

}  // namespace shardkeep
