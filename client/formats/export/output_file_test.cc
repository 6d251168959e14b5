#include "client/formats/export/output_file.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <random>

#include "client/formats/input_file.h"

namespace shardkeep::internal {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class OutputFileTest : public ::testing::Test {
 protected:
  ~OutputFileTest() override { fs::remove(path_); }

  const Path path_ = fs::temp_directory_path() / ("output-" + std::to_string(RandomId()));
};

TEST_F(OutputFileTest, HoldsWhatWasAppendedInPartsOfAnySize) {
  std::mt19937 random(1);
  for (const int64_t size : {0, 1, 4095, 4096, 4097, 8192, 100'000}) {
    for (const int64_t max_part : {100, 4096, 10'000, 1'000'000}) {
      std::string text(size, '\0');
      std::ranges::generate(text, [&] { return static_cast<char>(random()); });
      const auto file = *OutputFile::Create(path_, size, max_part);
      for (Bytes rest = AsBytes(text); !rest.empty();) {
        const size_t count = std::min<size_t>(rest.size(), random() % (2 * max_part));
        ASSERT_TRUE(file->Append(rest.first(count)).ok());
        rest = rest.subspan(count);
      }
      ASSERT_TRUE(file->Close().ok());
      EXPECT_TRUE(*InputFile::Open(path_)->ReadText(0, size + 1) == text)
          << size << " bytes in parts of " << max_part;
      fs::remove(path_);
    }
  }
}

TEST_F(OutputFileTest, AFailedFillIsReturned) {
  const auto file = *OutputFile::Create(path_, 10, 10);
  EXPECT_TRUE(
      absl::IsDataLoss(file->Append(10, [](MutableBytes) { return absl::DataLossError("rot"); })));
}

// Wherever in the file it happens, even in the last block or in the bytes after that.
TEST_F(OutputFileTest, AFailedWriteInTheBackgroundIsReported) {
  const std::string text(10 * 4096 + 100, 'x');
  const auto old_handler = std::signal(SIGXFSZ, SIG_IGN);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  for (const rlim_t blocks : {0, 1, 5, 9, 10}) {
    const rlimit low{blocks * 4096, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &low);
    const auto file = *OutputFile::Create(path_, std::ssize(text), 4096);
    absl::Status status = file->Append(AsBytes(text));
    if (status.ok()) status = file->Close();
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_THAT(status.ToString(), HasSubstr("cannot write: File too large")) << blocks;
    fs::remove(path_);
  }
  std::signal(SIGXFSZ, old_handler);
}

}  // namespace
}  // namespace shardkeep::internal
