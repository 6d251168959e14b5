#include <gmock/gmock.h>

#include "client/cli/describe.h"
#include "client/cli/key_tree.h"
#include "client/cli/table.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

using ::testing::ElementsAre;

TEST(TableTest, AlignsByDisplayWidthAndDropsEmptyColumns) {
  Table table({{"NAME"}, {"UNUSED"}, Right("N"), {"NOTE"}});
  table.Add({"é", "", "100", "x"});
  table.Add({"模型abc", "", "7"});
  EXPECT_EQ(table.ToString(),
            "NAME       N  NOTE\n"
            "é        100  x\n"
            "模型abc    7\n");
}

TEST(TableTest, CellsCannotDriveTheTerminal) {
  Table table({Table::Column{""}});
  table.Add({"\x1b[2J\nforged"});
  EXPECT_EQ(table.ToString(), "\\x1b[2J\\x0aforged\n");
}

TEST(PrintableTest, EscapesWhatIsNotUtf8) {
  EXPECT_EQ(Printable("é\u00a0模🙂~"), "é\u00a0模🙂~");
  EXPECT_EQ(Printable("\x7f\u009b"), R"(\x7f\x9b)");
  EXPECT_EQ(Printable("\x9b[2J caf\xe9 \xe6\xa8"), R"(\x9b[2J caf\xe9 \xe6\xa8)");
  EXPECT_EQ(Printable("\xc0\x9b \xed\xa0\x80"), R"(\xc0\x9b \xed\xa0\x80)");
  EXPECT_EQ(Printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");
}

TEST(KeyTreeTest, GroupsKeysAndJoinsChains) {
  const std::vector<std::string_view> keys = {"model.layers.0.w", "step", "model.layers.0.b",
                                              "model.layers.1.w", "rng.cpu"};
  EXPECT_THAT(KeyTree(keys),
              ElementsAre(TreeLine{"model.layers.", {}}, TreeLine{"├─ 0.", {}},
                          TreeLine{"│  ├─ w", 0}, TreeLine{"│  └─ b", 2}, TreeLine{"└─ 1.w", 3},
                          TreeLine{"step", 1}, TreeLine{"rng.cpu", 4}));
}

TEST(KeyTreeTest, ShowsEveryKeyOnceWhateverItsDots) {
  const std::vector<std::string_view> keys = {"a", "a.", "a.b", "a.b", ".", "..", "a..b", "ab.c"};
  std::vector<size_t> shown;
  for (const TreeLine& line : KeyTree(keys)) {
    if (line.index) shown.push_back(*line.index);
  }
  EXPECT_THAT(shown, ::testing::UnorderedElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
}

TEST(DescribeTest, DurationsRoundDown) {
  EXPECT_EQ(HumanDuration(absl::Seconds(-3)), "0s");
  EXPECT_EQ(HumanDuration(absl::Seconds(119)), "119s");
  EXPECT_EQ(HumanDuration(absl::Minutes(179)), "2h");
  EXPECT_EQ(HumanDuration(absl::Hours(72)), "3d");
}

}  // namespace
}  // namespace shardkeep::internal::cli
