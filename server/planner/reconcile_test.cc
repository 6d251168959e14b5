#include "server/planner/reconcile.h"

#include "tests/support/checks.h"

namespace shardkeep::server {
namespace {

using testing::ElementsAre;

const Entry kMatrix{.key = "w", .dtype = DType::kFloat32, .shape = {4, 6}};

LocalPlan Holding(const Entry& entry, const std::vector<Box>& boxes) {
  LocalPlan plan{std::make_shared<const std::vector<Entry>>(1, entry)};
  for (const Box& box : boxes) plan.shards.Add(0, box);
  return plan;
}

absl::StatusOr<GlobalPlan> Of(const std::vector<LocalPlan>& plans) {
  std::vector<const LocalPlan*> pointers(plans.size());
  std::ranges::transform(plans, pointers.begin(), [](const LocalPlan& plan) { return &plan; });
  return Reconcile(pointers);
}

TEST(Reconcile, AGapNamesTheKeyTheRanksAndTheRegion) {
  EXPECT_THAT(
      Of({Holding(kMatrix, {{{0, 0}, {1, 6}}}), Holding(kMatrix, {{{3, 0}, {1, 6}}})}),
      Fails(Reason::kBadTiling,
            "'w': no rank holds [1:3, 0:6] of shape [4, 6]; the key comes from ranks 0, 1"));
}

TEST(Reconcile, AnOverlapNamesTheKeyTheRanksAndTheRegion) {
  const absl::Status status = Of({Holding(kMatrix, {{{0, 0}, {4, 4}}}), Holding(kMatrix, {}),
                                  Holding(kMatrix, {{{0, 3}, {4, 3}}})})
                                  .status();
  EXPECT_THAT(status, Fails(Reason::kBadTiling, "overlap in [0:4, 3:4]"));
  EXPECT_THAT(GetErrorInfo(status).keys, ElementsAre("w"));
  EXPECT_THAT(GetErrorInfo(status).ranks, ElementsAre(0, 2));
}

TEST(Reconcile, RanksMustAgreeOnDtypeAndShape) {
  Entry half = kMatrix;
  half.dtype = DType::kBfloat16;
  EXPECT_THAT(Of({Holding(kMatrix, {}), Holding(half, {})}),
              Fails(Reason::kRanksDisagree,
                    "'w': rank 0 has float32 [4, 6], but rank 1 has bfloat16 [4, 6]"));
  Entry turned = kMatrix;
  turned.shape = {6, 4};
  EXPECT_THAT(Of({Holding(kMatrix, {}), Holding(turned, {})}),
              Fails(Reason::kRanksDisagree, "[6, 4]"));
}

TEST(Reconcile, ReplicasAreWrittenOnceAndSharedOutByBytes) {
  std::vector<Entry> entries;
  LocalPlan plan;
  for (const int64_t bytes : {900, 100, 400, 500, 300, 200, 600}) {
    plan.shards.Add(entries.size(), Box::Whole({bytes}));
    entries.push_back({.key = std::to_string(bytes), .shape = {bytes}});
  }
  plan.entries = std::make_shared<const std::vector<Entry>>(entries);
  const GlobalPlan global = Must(Of({plan, plan, plan}));
  EXPECT_EQ(global.layout->shard_count(), 7);
  for (const RankPlan& rank : global.ranks) {
    EXPECT_NEAR(rank.tensor_bytes, 1000, 100);
    EXPECT_EQ(rank.compare.size(), 7);
  }
}

TEST(Reconcile, ATensorOfTooManyPiecesIsRefused) {
  const Entry vast{.key = "w", .shape = {int64_t{1} << 60}};
  EXPECT_THAT(Of({Holding(vast, {Box::Whole(vast.shape)})}),
              Fails(Reason::kLimitExceeded, "pieces"));
}

}  // namespace
}  // namespace shardkeep::server
