#include "client/formats/import/series.h"

#include <gmock/gmock.h>

#include "common/status.h"

namespace shardkeep::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Each name with its step; or the error.
std::vector<std::string> Order(const std::vector<std::string>& paths) {
  const absl::StatusOr<std::vector<SeriesMember>> series = InStepOrder(paths);
  if (!series.ok()) return {std::string(Message(series.status()))};
  std::vector<std::string> lines;
  for (const SeriesMember& it : *series) lines.push_back(fmt::format("{} {}", it.name, it.step));
  return lines;
}

TEST(SeriesTest, StepsAreNumbersAndNotText) {
  EXPECT_THAT(Order({"old/step-1000/", "old/step-80.safetensors", "old/iter_0000900.pth.tar"}),
              ElementsAre("step-80 80", "iter_0000900 900", "step-1000 1000"));
}

TEST(SeriesTest, MetricInANameIsNoStep) {
  EXPECT_THAT(Order({"step=20-loss=0.11.ckpt", "step=3-loss=0.25.ckpt"}),
              ElementsAre("step=3-loss=0.25 3", "step=20-loss=0.11 20"));
  EXPECT_THAT(Order({"a-1", "loss=0.25.ckpt"}), ElementsAre(HasSubstr("does not end in a step")));
}

TEST(SeriesTest, NameComesFromTheFolderThatDiffers) {
  EXPECT_THAT(Order({"global_step_10/actor", "global_step_5/actor"}),
              ElementsAre("global_step_5 5", "global_step_10 10"));
  EXPECT_THAT(Order({"global_step_10/actor"}), ElementsAre("global_step_10 10"));
  EXPECT_THAT(Order({"run2/checkpoint-5", "run2/final"}), ElementsAre(HasSubstr("'final' does")));
}

TEST(SeriesTest, TwoPathsCannotHaveOneStep) {
  EXPECT_THAT(Order({"a-7.pt", "b-007"}), ElementsAre("'a-7.pt' and 'b-007' both have step 7"));
  EXPECT_THAT(Order({"a-7", "a-7"}), ElementsAre(HasSubstr("both have step 7")));
}

}  // namespace
}  // namespace shardkeep::internal
