#include "server/bucket/cached_objects.h"

#include <algorithm>
#include <deque>

#include "common/status.h"
#include "server/storage/blob_names.h"

namespace shardkeep::server {
namespace {

constexpr int64_t kBlockBytes = BlockCache::kBlockBytes;
// Most records fit in this, so one request opens a blob and reads its record.
constexpr int64_t kTailBytes = 16 * kKiB;
// One GET at a time is bound by its latency. For a reader that does not say what it will want, this
// is how far ahead its next blocks are asked for: as a multiple of what it has read in a row, and
// at most.
constexpr int64_t kAheadFactor = 4;
constexpr int64_t kMaxAheadBytes = 3 * kBlockBytes;
// For a reader that does say. They fit in the cache that each stream is sure to have.
constexpr size_t kBlocksAhead = 16;
constexpr size_t kMaxExpectedBlocks = 4096;

int64_t BlockBytes(int64_t size_bytes, int64_t number) {
  return std::clamp<int64_t>(size_bytes - number * kBlockBytes, 0, kBlockBytes);
}

}  // namespace

class CachedObjects::Object final : public ReadableFile {
 public:
  Object(CachedObjects& objects, std::string name, Bucket::Tail tail)
      : objects_(objects), name_(std::move(name)), tail_(std::move(tail)) {}

  int64_t size_bytes() const override { return tail_.size_bytes; }

  absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const override {
    RETURN_IF_ERROR(CheckRange(offset_bytes, out));
    ReadAhead(offset_bytes, offset_bytes + std::ssize(out));
    return ForEachBlock(offset_bytes, out, [&](int64_t number, int64_t at, MutableBytes part) {
      return objects_.cache_.Read(
          {name_, number}, BlockBytes(size_bytes(), number), at, part,
          [&](MutableBytes whole) { return ReadOnce(number * kBlockBytes, whole); });
    });
  }

  absl::Status ReadOnce(int64_t offset_bytes, MutableBytes out) const override {
    RETURN_IF_ERROR(CheckRange(offset_bytes, out));
    const int64_t in_tail_bytes = offset_bytes - (size_bytes() - std::ssize(tail_.bytes));
    if (in_tail_bytes < 0) return objects_.bucket_.GetRange(name_, offset_bytes, out);
    return HttpBody::Of(tail_.bytes).read(in_tail_bytes, out);
  }

  void DropCache() const override { objects_.Forget(name_); }

 private:
  void ReadAhead(int64_t start_bytes, int64_t end_bytes) const {
    if (run_end_bytes_.exchange(end_bytes) != start_bytes) run_start_bytes_ = start_bytes;
    const int64_t ahead_bytes =
        std::min(kAheadFactor * (end_bytes - run_start_bytes_), kMaxAheadBytes);
    const int64_t horizon_bytes = std::min(end_bytes + ahead_bytes, size_bytes() - kTailBytes);
    for (int64_t number = start_bytes / kBlockBytes + 1; number * kBlockBytes < horizon_bytes;
         ++number) {
      objects_.ReadAhead({name_, number});
    }
  }

  absl::Status CheckRange(int64_t offset_bytes, MutableBytes out) const {
    const bool inside = offset_bytes >= 0 && offset_bytes <= size_bytes() - std::ssize(out);
    if (inside) return absl::OkStatus();
    objects_.pack_sizes_.Erase(name_);  // In case an operator puts a whole copy back.
    return Damaged("{} is cut short", name_);
  }

  CachedObjects& objects_;
  const std::string name_;
  const Bucket::Tail tail_;
  // The latest reads that followed one another.
  mutable std::atomic<int64_t> run_start_bytes_ = 0;
  mutable std::atomic<int64_t> run_end_bytes_ = 0;
};

// The blocks that one reader has yet to pass, of which the first few are being fetched.
class CachedObjects::Window final : public Prefetcher {
 public:
  explicit Window(CachedObjects& objects) : objects_(objects) {}

  void Expect(const std::string& pack, int64_t offset_bytes, int64_t length_bytes) override {
    for (BlockCache::Key key{pack, offset_bytes / kBlockBytes};
         key.second * kBlockBytes < offset_bytes + length_bytes &&
         keys_.size() < kMaxExpectedBlocks;
         ++key.second) {
      if (keys_.empty() || keys_.back() != key) keys_.push_back(key);
    }
  }

  void Reach(const std::string& pack, int64_t offset_bytes) override {
    const auto reached = std::ranges::find_if(keys_, [&](const BlockCache::Key& key) {
      return key.second == offset_bytes / kBlockBytes && key.first == pack;
    });
    if (reached == keys_.end()) return;
    started_ -= std::min<size_t>(started_, reached - keys_.begin());
    keys_.erase(keys_.begin(), reached);
    started_ = std::max<size_t>(started_, 1);  // The reader fetches that one itself.
    while (started_ < std::min(keys_.size(), kBlocksAhead) && objects_.ReadAhead(keys_[started_])) {
      ++started_;
    }
  }

 private:
  CachedObjects& objects_;
  std::deque<BlockCache::Key> keys_;
  size_t started_ = 0;
};

absl::StatusOr<std::unique_ptr<ReadableFile>> CachedObjects::Open(const std::string& name) {
  absl::StatusOr<Bucket::Tail> tail = bucket_.GetTail(name, kTailBytes);
  if (absl::IsNotFound(tail.status())) Forget(name);
  RETURN_IF_ERROR(tail.status());
  if (name.starts_with(kPackFolder)) {
    const auto size_bytes = std::make_shared<int64_t>(tail->size_bytes);
    if (*pack_sizes_.Insert(name, size_bytes, 0) != *size_bytes) Forget(name);
  }
  return std::make_unique<Object>(*this, name, *std::move(tail));
}

absl::StatusOr<std::unique_ptr<ReadableFile>> CachedObjects::OpenKnown(const std::string& pack) {
  ASSIGN_OR_RETURN(const int64_t size_bytes, SizeOf(pack));
  return std::make_unique<Object>(*this, pack, Bucket::Tail{size_bytes});
}

std::unique_ptr<Prefetcher> CachedObjects::NewPrefetcher() {
  return std::make_unique<Window>(*this);
}

void CachedObjects::Forget(const std::string& name) {
  pack_sizes_.Erase(name);
  cache_.Forget(name);
}

absl::StatusOr<int64_t> CachedObjects::SizeOf(const std::string& pack) {
  const auto ask = [&]() -> absl::StatusOr<std::shared_ptr<const int64_t>> {
    ASSIGN_OR_RETURN(const Bucket::Tail tail, bucket_.GetTail(pack, 1));
    return std::make_shared<const int64_t>(tail.size_bytes);
  };
  ASSIGN_OR_RETURN(const std::shared_ptr<const int64_t> size_bytes,
                   pack_sizes_.FindOrLoad(pack, ask, [](int64_t) { return 0; }));
  return *size_bytes;
}

bool CachedObjects::ReadAhead(const BlockCache::Key& key) {
  return cache_.ReadAhead(
      key,
      [this, key]() -> absl::StatusOr<int64_t> {
        ASSIGN_OR_RETURN(const int64_t size_bytes, SizeOf(key.first));
        return BlockBytes(size_bytes, key.second);
      },
      [this, key](MutableBytes whole) {
        return bucket_.GetRange(key.first, key.second * kBlockBytes, whole);
      });
}

}  // namespace shardkeep::server
