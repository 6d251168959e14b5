// Views and buffers of raw bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline Bytes AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline MutableBytes AsMutableBytes(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}
inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Returns the end of the copy. Not std::ranges::copy, which GCC 12 makes a loop over single bytes.
inline std::byte* CopyBytes(Bytes bytes, std::byte* to) {
  if (!bytes.empty()) std::memcpy(to, bytes.data(), bytes.size());
  return to + bytes.size();
}

// Eight bytes that sort as the numbers do.
std::string BigEndian(uint64_t number);
uint64_t FromBigEndian(std::string_view bytes);

// From the operating system, so that forked processes draw differently. Never 0.
uint64_t RandomId();

// Memory for direct I/O, not cleared. It is on huge pages if the kernel agrees: a disk takes each
// as one segment, where small pages are 512.
inline constexpr size_t kHugePageBytes = 2 << 20;
struct FreeHugePages {
  void operator()(std::byte* memory) const;
};
using HugePages = std::unique_ptr<std::byte[], FreeHugePages>;
HugePages AllocateHugePages(size_t bytes);

// Such memory, of kMaxFrameBytes. Released buffers are kept for reuse, up to a bound, because
// faulting in fresh pages costs as much as the copy that fills them.
std::shared_ptr<std::byte[]> TakeFrameBuffer();

}  // namespace shardkeep
