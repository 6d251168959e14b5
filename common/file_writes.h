// Writing to a file, straight to the disk where the file system allows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/bytes.h"

namespace shardkeep {

inline constexpr size_t kPageAlignment = 4096;

constexpr size_t WholePages(size_t bytes) {
  return (bytes + kPageAlignment - 1) / kPageAlignment * kPageAlignment;
}

// Has writes go past the page cache, until the first one that is not aligned as the device wants.
// Does nothing on a file system without direct I/O.
void BypassPageCache(int descriptor);

// Writes all of `bytes`. Returns 0 or an errno. Several threads may write to one file.
[[nodiscard]] int WriteAt(int descriptor, int64_t offset_bytes, Bytes bytes);

}  // namespace shardkeep
