#include "server/storage/file_system.h"

#include <fcntl.h>

#include "common/limits.h"
#include "server/storage/descriptor.h"
#include "tests/support/checks.h"
#include "tests/support/states.h"

namespace shardkeep::server {
namespace {

class RealFile : public testing::Test {
 protected:
  RealFile() { EXPECT_OK(Must(PosixFileSystem().Create(path_))->Append(AsBytes(noise_))); }
  ~RealFile() override { EXPECT_OK(PosixFileSystem().Remove(path_)); }

  const std::string path_ = fmt::format("{}file-{:x}", testing::TempDir(), RandomId());
  const std::string noise_ = Noise(1, 3 * kMiB + 5).bytes;
};

TEST_F(RealFile, IsReadDirectlyAtAnyOffsetAndNotPastItsEnd) {
  if (!Descriptor::Open(path_, O_RDONLY | O_DIRECT).ok()) GTEST_SKIP() << "no direct I/O here";
  const std::unique_ptr<ReadableFile> file = Must(PosixFileSystem().Open(path_));
  const HugePages memory = AllocateHugePages(kHugePageBytes);
  const MutableBytes room(memory.get(), kMiB + 2 * kPageAlignment);
  for (const int64_t at : {0L, 1L, 4095L, 4096L, 2 * kMiB + 5}) {
    for (const int64_t bytes : {1L, kMiB - 1, kMiB}) {
      const Bytes got = file->ReadDirect(at, bytes, room).value_or(Bytes());
      EXPECT_TRUE(AsText(got) == noise_.substr(at, bytes)) << bytes << " at " << at;
    }
  }
  EXPECT_FALSE(file->ReadDirect(2 * kMiB + 6, kMiB, room));
  EXPECT_FALSE(file->ReadDirect(90 * kMiB, kMiB, room));
}

}  // namespace
}  // namespace shardkeep::server
