// Reading a checkpoint of any size through a fixed amount of memory.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/progress.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "common/mutex.h"
#include "common/piece_cut.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

// Large enough that few stored pieces straddle two portions, and so are read twice.
inline constexpr int64_t kPortionBytes = 32 * kMiB;

// A box of a stored entry, in row-major order and converted to `dtype`.
struct Slice {
  const StoredEntry* stored;
  Box box;
  DType dtype;

  static Slice Whole(const StoredEntry& stored) {
    return {&stored, Box::Whole(stored.entry.shape), stored.entry.dtype};
  }
  int64_t bytes() const { return box.elements() * ElementBytes(dtype); }
};

int64_t BytesOf(std::span<const Slice> slices);

// Cuts the boxes of `items` as needed, and groups the parts in order into portions of at most
// `portion_bytes`. An item has a `box` and `bytes()`, like a Slice. Empty ones are dropped.
template <typename Item>
std::vector<std::vector<Item>> CutIntoPortions(std::span<const Item> items,
                                               int64_t portion_bytes = kPortionBytes) {
  std::vector<std::vector<Item>> portions;
  int64_t free_bytes = 0;
  for (const Item& item : items) {
    if (item.box.empty()) continue;
    const PieceCut cut(item.box, item.bytes() / item.box.elements(), portion_bytes);
    for (int64_t i = 0; i < cut.count(); ++i) {
      if (cut.PieceBytes(i) > free_bytes) {
        portions.emplace_back();
        free_bytes = portion_bytes;
      }
      portions.back().emplace_back(item).box = cut.Piece(i);
      free_bytes -= cut.PieceBytes(i);
    }
  }
  return portions;
}

// Turns slices into one run of bytes, whatever the shards that they were saved in. So a file is
// written in order and in large parts, even where a tensor was tiled by columns.
class PortionReader {
 public:
  // `total_bytes` is for `progress`: the size of all that will be read.
  PortionReader(Checkpoint& checkpoint, CallOptions call, Progress progress = {},
                int64_t total_bytes = 0);

  // The bytes of `slices`, one after another. They last until the next call.
  absl::StatusOr<Bytes> Load(std::span<const Slice> slices);

  // All of a value or a file.
  absl::StatusOr<std::string> LoadText(const StoredEntry& stored);

  // Like Load, but into `out`, which has the slices' size.
  absl::Status LoadInto(std::span<const Slice> slices, MutableBytes out);

  // A note for the user if conversion turned any finite number into an infinity.
  std::optional<std::string> OverflowNote();

 private:
  LoadTarget TargetFor(const Slice& slice, std::byte* place);

  Checkpoint& checkpoint_;
  const CallOptions call_;
  const Progress progress_;
  const int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  std::vector<std::byte> loaded_;
  Mutex mu_;
  std::set<std::string> overflowed_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::internal
