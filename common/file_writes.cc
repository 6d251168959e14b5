#include "common/file_writes.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace shardkeep {

void BypassPageCache(int descriptor) { fcntl(descriptor, F_SETFL, O_DIRECT); }

int WriteAt(int descriptor, int64_t offset_bytes, Bytes bytes) {
  bool may_be_direct = true;
  while (!bytes.empty()) {
    // A last part of a page goes by itself, so that only that part needs the page cache.
    const size_t pages_bytes = bytes.size() / kPageAlignment * kPageAlignment;
    const ssize_t written = pwrite(descriptor, bytes.data(),
                                   pages_bytes > 0 ? pages_bytes : bytes.size(), offset_bytes);
    if (written >= 0) {
      bytes = bytes.subspan(written);
      offset_bytes += written;
    } else if (errno == EINVAL && std::exchange(may_be_direct, false)) {
      fcntl(descriptor, F_SETFL, 0);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

}  // namespace shardkeep
