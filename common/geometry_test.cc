// Boxes, tilings, cuts and strided copies, each against a model that visits every element.
#include <numeric>

#include "common/bytes.h"
#include "common/piece_cut.h"
#include "common/strided.h"
#include "common/tiling.h"
#include "common/validate.h"
#include "tests/support/boxes.h"

namespace shardkeep {
namespace {

using absl::StatusCode;

TEST(Box, IntersectionHoldsExactlyTheSharedElements) {
  ForSeeds(500, [](Random& random) {
    const Dims shape = RandomShape(random);
    const Box a = RandomBox(random, shape);
    const Box b = RandomBox(random, shape);
    std::vector<int64_t> shared;
    std::ranges::set_intersection(PositionsOf(a, shape), PositionsOf(b, shape),
                                  std::back_inserter(shared));
    const std::optional<Box> overlap = Intersect(a, b);
    ASSERT_EQ(overlap.has_value(), !shared.empty());
    if (overlap) EXPECT_EQ(PositionsOf(*overlap, shape), shared);
  });
}

std::optional<TilingFault> FaultOf(const Dims& shape, const std::vector<Box>& boxes) {
  std::vector<const Box*> pointers(boxes.size());
  std::ranges::transform(boxes, pointers.begin(), [](const Box& box) { return &box; });
  return Must(FindTilingFault(shape, pointers));
}

TEST(Tiling, FindsAFaultExactlyWhenThereIsOne) {
  ForSeeds(2000, [](Random& random) {
    const Dims shape = RandomShape(random);
    std::vector<Box> boxes = RandomTiling(random, shape);
    for (int changes = random.Between(0, 2); changes > 0; --changes) {
      boxes[random.Next() % boxes.size()] = RandomBox(random, shape);
    }
    std::erase_if(boxes, [](const Box& box) { return box.empty(); });
    std::vector<int> covers(Box::Whole(shape).elements());
    for (const Box& box : boxes) {
      for (const int64_t position : PositionsOf(box, shape)) ++covers[position];
    }
    const std::optional<TilingFault> fault = FaultOf(shape, boxes);
    ASSERT_EQ(!fault, std::ranges::count(covers, 1) == std::ssize(covers));
    if (!fault) return;
    EXPECT_FALSE(fault->region.empty());
    if (fault->overlap) {
      EXPECT_NE(fault->overlap->first, fault->overlap->second);
      EXPECT_TRUE(boxes[fault->overlap->first].Contains(fault->region));
      EXPECT_TRUE(boxes[fault->overlap->second].Contains(fault->region));
    } else {
      for (const int64_t at : PositionsOf(fault->region, shape)) EXPECT_EQ(covers[at], 0);
    }
  });
}

TEST(Tiling, AcceptsAPinwheelThatNoStraightCutDivides) {
  EXPECT_FALSE(FaultOf(
      {3, 3},
      {{{0, 0}, {1, 2}}, {{0, 2}, {2, 1}}, {{2, 1}, {1, 2}}, {{1, 0}, {2, 1}}, {{1, 1}, {1, 1}}}));
}

TEST(PieceCut, PiecesAreTheShardsBytesInOrder) {
  ForSeeds(500, [](Random& random) {
    const Dims shape = RandomShape(random);
    const Box shard = RandomBox(random, shape);
    const int64_t limit = random.Between(4, 200);
    const PieceCut cut(shard, 4, limit);
    std::vector<int64_t> positions;
    for (int64_t i = 0; i < cut.count(); ++i) {
      const std::vector<int64_t> its = PositionsOf(cut.Piece(i), shape);
      EXPECT_EQ(cut.PieceBytes(i), 4 * std::ssize(its));
      EXPECT_THAT(cut.PieceBytes(i), testing::AllOf(testing::Gt(0), testing::Le(limit)));
      positions.insert(positions.end(), its.begin(), its.end());
    }
    EXPECT_EQ(positions, PositionsOf(shard, shape));
    const std::optional<Box> region = Intersect(shard, RandomBox(random, shape));
    if (!region) return;
    const auto [first, end] = cut.Spanning(*region);
    for (int64_t i = 0; i < cut.count(); ++i) {
      if (Intersect(cut.Piece(i), *region)) EXPECT_TRUE(first <= i && i < end);
    }
  });
}

TEST(Strides, GatherAndScatterMoveTheRegionAndNothingElse) {
  ForSeeds(1000, [](Random& random) {
    const Dims shape = RandomShape(random);
    const Box region = RandomBox(random, shape);
    if (region.empty()) return;
    const int64_t element_bytes = 1 << random.Between(0, 4);
    // The dimensions lie in any order, some with gaps and some backwards.
    std::vector<size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (!order.empty()) std::swap(order[random.Next() % order.size()], order.back());
    Dims strides(shape.size());
    int64_t span_bytes = element_bytes;
    int64_t origin = 0;
    for (const size_t dim : order) {
      strides[dim] = random.OneIn(6) ? -span_bytes : span_bytes;
      if (strides[dim] < 0) origin += (shape[dim] - 1) * span_bytes;
      span_bytes *= shape[dim] + (random.OneIn(6) ? 1 : 0);
    }
    std::string memory = RandomBytes(random, span_bytes);
    std::string expected_dense;
    std::string expected_scattered(span_bytes, '\0');
    for (int64_t position : PositionsOf(region, shape)) {
      int64_t at = origin;
      for (size_t dim = shape.size(); dim-- > 0; position /= shape[dim]) {
        at += position % shape[dim] * strides[dim];
      }
      expected_dense.append(memory, at, element_bytes);
      expected_scattered.replace(at, element_bytes, memory, at, element_bytes);
    }
    const Strides layout(shape, element_bytes, strides);
    std::string dense(expected_dense.size(), '\0');
    layout.Gather(&AsBytes(memory)[origin], region, AsMutableBytes(dense).data());
    EXPECT_EQ(dense, expected_dense);
    if (const auto offset = layout.DenseOffset(region)) {
      EXPECT_EQ(memory.substr(origin + *offset, dense.size()), dense);
    }
    std::ranges::fill(memory, '\0');
    layout.Scatter(AsBytes(dense).data(), region, &AsMutableBytes(memory)[origin]);
    EXPECT_EQ(memory, expected_scattered);
  });
}

TEST(Sizes, AreSixtyFourBitsAndNeverOverflow) {
  EXPECT_EQ(Must(TensorBytes({1 << 20, 1 << 20}, 4)), int64_t{1} << 42);
  EXPECT_THAT(TensorBytes({INT64_MAX, 2}, 1), Fails(StatusCode::kInvalidArgument, "2^63"));
  EXPECT_THAT(TensorBytes({0, INT64_MAX}, 2), Fails(StatusCode::kInvalidArgument, "2^63"));
  EXPECT_THAT(TensorBytes({-1}, 1), Fails(StatusCode::kInvalidArgument, "negative"));
  EXPECT_THAT(ValidateBox({{INT64_MAX}, {1}}, {4}), Fails(StatusCode::kInvalidArgument, "fit"));
  EXPECT_OK(ValidateBox({{6}, {0}}, {4}));
}

}  // namespace
}  // namespace shardkeep
