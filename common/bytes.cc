#include "common/bytes.h"

#include <sys/mman.h>
#include <sys/random.h>

#include <new>
#include <vector>

#include "common/limits.h"
#include "common/mutex.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr std::align_val_t kAlignment{kHugePageBytes};

class FrameBuffers {
 public:
  std::byte* Take() {
    {
      const MutexLock lock(mu_);
      if (!idle_.empty()) {
        std::byte* buffer = idle_.back();
        idle_.pop_back();
        return buffer;
      }
    }
    return AllocateHugePages(kMaxFrameBytes).release();
  }

  void Release(std::byte* buffer) {
    const MutexLock lock(mu_);
    if (idle_.size() < kMaxIdle) {
      idle_.push_back(buffer);
    } else {
      FreeHugePages()(buffer);
    }
  }

 private:
  static constexpr size_t kMaxIdle = 32;

  Mutex mu_;
  std::vector<std::byte*> idle_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::string BigEndian(uint64_t number) {
  std::string bytes(8, '\0');
  for (size_t i = 8; i-- > 0; number >>= 8) bytes[i] = static_cast<char>(number);
  return bytes;
}

uint64_t FromBigEndian(std::string_view bytes) {
  uint64_t number = 0;
  for (const char byte : bytes) number = number << 8 | static_cast<unsigned char>(byte);
  return number;
}

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) CHECK(getentropy(&id, sizeof id) == 0);
  return id;
}

void FreeHugePages::operator()(std::byte* memory) const { ::operator delete(memory, kAlignment); }

HugePages AllocateHugePages(size_t bytes) {
  void* memory = ::operator new(bytes, kAlignment);
  madvise(memory, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  return HugePages(static_cast<std::byte*>(memory));
}

std::shared_ptr<std::byte[]> TakeFrameBuffer() {
  // Never destroyed: gRPC's threads may release a buffer while the process exits.
  static auto* const buffers = new FrameBuffers;
  return {buffers->Take(), [](std::byte* buffer) { buffers->Release(buffer); }};
}

}  // namespace shardkeep
