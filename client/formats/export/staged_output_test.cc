#include "client/formats/export/staged_output.h"

#include <gmock/gmock.h>

#include <fstream>

#include "client/formats/input_file.h"
#include "common/bytes.h"

namespace shardkeep::internal {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class StagedOutputTest : public ::testing::Test {
 protected:
  StagedOutputTest() { fs::create_directory(root_); }
  ~StagedOutputTest() override { fs::remove_all(root_); }

  static void Put(const Path& path, std::string_view text) { std::ofstream(path) << text; }
  static std::string Get(const Path& path) { return *InputFile::Open(path)->ReadText(0, 100); }

  const Path root_ = fs::temp_directory_path() / ("staged-" + std::to_string(RandomId()));
};

TEST_F(StagedOutputTest, NewFolderAppearsOnlyWhenPublished) {
  auto output = *StagedOutput::ForFolder(root_ / "out/", {"sub/a", "b"}, {}, false);
  Put(output->PathOf("sub/a"), "1");
  Put(output->PathOf("b"), "2");
  EXPECT_FALSE(fs::exists(root_ / "out"));
  ASSERT_TRUE(output->Publish().ok());
  output.reset();
  EXPECT_THAT(*ListFolder(root_), ElementsAre("out"));
  EXPECT_EQ(Get(root_ / "out/sub/a"), "1");
}

TEST_F(StagedOutputTest, ForceRemovesRivalsInSubfolders) {
  fs::create_directory(root_ / "unet");
  Put(root_ / "unet/part-2", "stale");
  Put(root_ / "part-2", "mine");
  auto output = *StagedOutput::ForFolder(root_, {"unet/part-1"}, {"unet/part-*"}, true);
  Put(output->PathOf("unet/part-1"), "new");
  ASSERT_TRUE(output->Publish().ok());
  EXPECT_THAT(*ListFolder(root_ / "unet"), ElementsAre("part-1"));
  EXPECT_EQ(Get(root_ / "part-2"), "mine");
}

TEST_F(StagedOutputTest, EmptyFolderIsNotMadeThroughALink) {
  fs::create_directories(root_ / "out");
  fs::create_directories(root_ / "elsewhere");
  fs::create_directory_symlink("../elsewhere", root_ / "out/logs");
  const auto output = *StagedOutput::ForFolder(root_ / "out", {}, {}, true);
  EXPECT_FALSE(output->AddEmptyFolder("../up").ok());
  ASSERT_TRUE(output->AddEmptyFolder("logs/old").ok());
  EXPECT_FALSE(output->Publish().ok());
  EXPECT_THAT(*ListFolder(root_ / "elsewhere"), IsEmpty());
}

TEST_F(StagedOutputTest, DroppedOutputLeavesNothing) {
  Put((*StagedOutput::ForFile(root_ / "f", false))->PathOf("f"), "half");
  EXPECT_THAT(*ListFolder(root_), IsEmpty());
}

TEST_F(StagedOutputTest, FileThatAppearsMeanwhileIsNotReplaced) {
  const auto output = *StagedOutput::ForFile(root_ / "f", false);
  Put(output->PathOf("f"), "ours");
  Put(root_ / "f", "theirs");
  EXPECT_TRUE(absl::IsAlreadyExists(output->Publish()));
  EXPECT_EQ(Get(root_ / "f"), "theirs");
}

TEST_F(StagedOutputTest, ForceRemovesRivalsAndNothingElse) {
  Put(root_ / "part-2", "stale");
  Put(root_ / "notes", "mine");
  EXPECT_TRUE(absl::IsAlreadyExists(
      StagedOutput::ForFolder(root_, {"part-1"}, {"part-*"}, false).status()));
  auto output = *StagedOutput::ForFolder(root_, {"part-1"}, {"part-*"}, true);
  Put(output->PathOf("part-1"), "new");
  EXPECT_EQ(Get(root_ / "part-2"), "stale");
  ASSERT_TRUE(output->Publish().ok());
  output.reset();
  EXPECT_THAT(*ListFolder(root_), ElementsAre("notes", "part-1"));
}

TEST_F(StagedOutputTest, NamesCannotLeaveTheFolder) {
  fs::create_directories(root_ / "out");
  fs::create_directory_symlink(root_, root_ / "out/link");
  for (const char* name : {"../a", "/a", "b/../../a", "link/a", "", "a\nb"}) {
    EXPECT_TRUE(
        absl::IsInvalidArgument(StagedOutput::ForFolder(root_ / "out", {name}, {}, true).status()))
        << name;
  }
}

TEST_F(StagedOutputTest, ReplacingAFileFailsAnImportThatIsReadingIt) {
  Put(root_ / "f", "old");
  const InputFile input = *InputFile::Open(root_ / "f");
  const auto output = *StagedOutput::ForFile(root_ / "f", true);
  Put(output->PathOf("f"), "new");
  ASSERT_TRUE(output->Publish().ok());
  EXPECT_TRUE(absl::IsAborted(input.ReadText(0, 3).status()));
}

}  // namespace
}  // namespace shardkeep::internal
