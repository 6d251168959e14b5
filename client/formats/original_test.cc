#include "client/formats/original.h"

#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"

namespace shardkeep::internal {
namespace {

using ::testing::ElementsAre;

// Stored checkpoints hold this form, so it must stay readable.
constexpr char kVersion1[] =
    R"({"version":1,"models":[{"packing":"torch","subfolder":"unet/","prefix":"unet.","files":[)"
    R"({"name":"a.bin","stretches":[[3,"unet.w",[1],[2]],[4]]},{"name":"b","stretches":[[1]]}]}],)"
    R"("empty_folders":["logs"],"executables":["run.sh"]})";

absl::StatusOr<std::vector<std::string>> Boxes(const std::string& text) {
  static const std::vector<StoredEntry> kEntries = {
      {.entry = {.key = "unet.w", .shape = {3}}},
      {.entry = {.key = kRestFile, .kind = EntryKind::kFile, .shape = {8}}}};
  const absl::StatusOr<OriginalFolder> original = DecodeOriginal(text);
  if (!original.ok()) return original.status();
  const absl::StatusOr<OriginalSlices> slices = SliceOriginal(*original, kEntries);
  if (!slices.ok()) return slices.status();
  std::vector<std::string> files;
  for (const std::vector<Slice>& file : slices->front()) {
    files.emplace_back();
    for (const Slice& slice : file) files.back() += slice.box.ToString();
  }
  return files;
}

TEST(OriginalTest, FilesTakeTheRestInTurn) {
  EXPECT_THAT(*Boxes(kVersion1), ElementsAre("[0:3][1:3][3:7]", "[7:8]"));
  EXPECT_EQ(EncodeOriginal(*DecodeOriginal(kVersion1)), kVersion1);
}

TEST(OriginalTest, RefusesEachKindOfDamage) {
  const std::vector<std::pair<std::string, std::string>> changes = {
      {R"("version":1)", R"("version":2)"},
      {"torch", "tar"},
      {"unet/", "../"},
      {"unet/", "/"},
      {"unet/", "unet"},
      {"a.bin", "../a.bin"},
      {"logs", "/logs"},
      {"unet.w", "unet.v"},
      {"[1],[2]", "[2],[2]"},
      {"[1],[2]", "[1,0],[2,1]"},
      {"[4]", "[5]"},
      {"[4]", "[-4]"},
      {"[4]", "[9223372036854775807]"},
      {"[4]", "[]"}};
  for (const auto& [from, to] : changes) {
    EXPECT_FALSE(Boxes(absl::StrReplaceAll(kVersion1, {{from, to}})).ok()) << to;
  }
}

}  // namespace
}  // namespace shardkeep::internal
