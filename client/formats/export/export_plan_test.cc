#include "client/formats/export/export_plan.h"

#include <gmock/gmock.h>

#include "common/status.h"

namespace shardkeep::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

StoredEntry Tensor(std::string key, Dims shape, DType dtype = DType::kUint8,
                   std::string tied_to = "") {
  return {.entry = {.key = std::move(key),
                    .dtype = dtype,
                    .shape = std::move(shape),
                    .tied_to = std::move(tied_to)}};
}

// A line for each file, with its keys; or the error.
std::vector<std::string> Plan(const std::vector<StoredEntry>& entries, const LayoutOptions& layout,
                              const SelectOptions& select = {}) {
  const absl::StatusOr<Selection> selection = Select(entries, select);
  if (!selection.ok()) return {std::string(Message(selection.status()))};
  const absl::StatusOr<ExportPlan> plan = PlanExport(*selection, /*world_size=*/2, {}, layout);
  if (!plan.ok()) return {std::string(Message(plan.status()))};
  std::vector<std::string> lines;
  for (const PlannedFile& file : plan->files) {
    lines.push_back(Path(file.name).stem());
    for (const HeaderTensor& tensor : file.header.tensors) lines.back() += " " + tensor.key;
  }
  return lines;
}

TEST(ExportPlanTest, FillsFilesToTheLimitAndGivesALargerTensorItsOwn) {
  EXPECT_THAT(
      Plan({Tensor("a", {6}), Tensor("b", {4}), Tensor("c", {11}), Tensor("d", {1})},
           {.max_file_bytes = 10}),
      ElementsAre("model-00001-of-00003 a b", "model-00002-of-00003 c", "model-00003-of-00003 d"));
}

TEST(ExportPlanTest, WidestElementsComeFirstSoThatAllAreAligned) {
  EXPECT_THAT(Plan({Tensor("byte", {1}), Tensor("half", {1}, DType::kFloat16),
                    Tensor("long", {1}, DType::kInt64)},
                   {}),
              ElementsAre("model-00001-of-00001 long half byte"));
}

TEST(ExportPlanTest, TiedKeyIsWrittenWhenItsOriginIsNotSelected) {
  EXPECT_THAT(Plan({Tensor("a", {2}), Tensor("b", {2}, DType::kUint8, "a"),
                    Tensor("c", {2}, DType::kUint8, "a")},
                   {.drop_tied = true}, {.keys = {"[bc]"}}),
              ElementsAre("model-00001-of-00001 b"));
}

TEST(ExportPlanTest, IndexChoosesAmongTiedKeysButMustPlaceAllOthers) {
  std::vector<StoredEntry> entries = {Tensor("a", {2}), Tensor("b", {2}, DType::kUint8, "a")};
  const LayoutOptions layout{.weight_map = WeightMap{{"b", "x.safetensors"}}};
  EXPECT_THAT(Plan(entries, layout), ElementsAre("x b"));
  entries.push_back(Tensor("c", {2}));
  EXPECT_THAT(Plan(entries, layout), ElementsAre(HasSubstr("no file for 'c'")));
}

TEST(ExportPlanTest, SecondBoxOfARankGetsAFileOfItsOwn) {
  StoredEntry tensor = Tensor("w", {3});
  tensor.shards = {{{{0}, {1}}, 0}, {{{1}, {1}}, 1}, {{{2}, {1}}, 0}};
  EXPECT_THAT(Plan({tensor}, {.sharded = true}), ElementsAre("shard-00001-model-00001-of-00001 w",
                                                             "shard-00002-model-00001-of-00001 w",
                                                             "shard-00003-model-00001-of-00001 w"));
}

TEST(ExportPlanTest, StrippingAPrefixNeverMergesKeys) {
  EXPECT_THAT(Plan({Tensor("model.a", {1}), Tensor("a", {1})}, {}, {.strip_prefix = "model."}),
              ElementsAre(HasSubstr("'model.a' and 'a' would be the same key")));
}

TEST(ExportPlanTest, PortionsCoverTheSlicesInOrder) {
  const StoredEntry wide = Tensor("wide", {2, 5}, DType::kInt16);
  const StoredEntry empty = Tensor("empty", {0});
  const StoredEntry scalar = Tensor("scalar", {});
  const std::vector slices = {Slice::Whole(wide), Slice::Whole(empty), Slice::Whole(scalar)};
  std::vector<std::string> portions;
  for (const auto& portion : CutIntoPortions<Slice>(slices, 8)) {
    portions.emplace_back();
    for (const Slice& slice : portion) portions.back() += slice.box.ToString();
  }
  EXPECT_THAT(portions, ElementsAre("[0:1, 0:4]", "[0:1, 4:5]", "[1:2, 0:4]", "[1:2, 4:5][]"));
}

TEST(ExportPlanTest, ParsesSizesAsTransformersDoes) {
  EXPECT_EQ(*ParseByteSize("5GB"), 5'000'000'000);
  EXPECT_EQ(*ParseByteSize("1.5 kib"), 1536);
  EXPECT_EQ(*ParseByteSize("100"), 100);
  for (const char* bad : {"", "GB", "0", "-1MB", "5G", "nan", "inf", "1e30", "1,5GB"}) {
    EXPECT_FALSE(ParseByteSize(bad).ok()) << bad;
  }
}

}  // namespace
}  // namespace shardkeep::internal
