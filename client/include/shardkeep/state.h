// How a rank describes the memory that it saves from and loads into.
//
// Nothing here owns tensor bytes: they must stay alive, and unchanged during a save, until the call
// that was given them returns.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/entry.h"

namespace shardkeep {

// Callbacks for elements that are not in addressable memory: on an accelerator, in a file, or in
// need of conversion. `region` counts from the first element of the shard, `bytes` holds it in
// row-major order and is at most a few MiB. They are called from several threads at once, and may
// be called again for a region after a retry. An error ends the save or load with that status.
using Fetch = std::function<absl::Status(const Box& region, std::span<std::byte> bytes)>;
using Deliver = std::function<absl::Status(const Box& region, std::span<const std::byte> bytes)>;

// One box of a tensor that this rank holds.
struct SaveShard {
  Box box;
  // The box's first element.
  const void* data = nullptr;
  // The distance between neighbours in each dimension. Empty means dense and row-major.
  Dims strides_bytes = {};
  // Used in place of `data` if set.
  Fetch fetch = {};
};

// An entry and this rank's shards of it: none, one or several. A tied entry lists its shards too.
struct SaveEntry {
  Entry entry;
  std::vector<SaveShard> shards;

  // A dense row-major tensor that this rank holds whole.
  static SaveEntry Tensor(std::string key, DType dtype, const Dims& shape, const void* data);
  // Opaque bytes, which are borrowed.
  static SaveEntry Value(std::string key, std::string_view bytes);
  static SaveEntry File(std::string name, std::string_view bytes);
};

// One box of a stored entry that this rank wants, and where to put it.
struct LoadTarget {
  std::string key;
  // What the caller expects of the whole entry. A difference is an error.
  DType dtype = DType::kUint8;
  Dims shape;
  Box box;
  // As in SaveShard.
  void* data = nullptr;
  Dims strides_bytes = {};
  Deliver deliver = {};
  // Whose copy of a per-rank entry to load. Unset means this rank's own, which needs the world size
  // that saved it. Another rank's needs OpenOptions::all_ranks.
  std::optional<int> owner = {};
  // For OpenOptions::since. A target with `deliver` gets differences only if `fetch` gives what it
  // holds. A blank one holds nothing yet, and gets none.
  Fetch fetch = {};
  bool is_blank = false;
};

// Copies `region` of a shard into `bytes`, in row-major order. `region` counts from the shard's
// first element. This is how a save reads a shard, and how to snapshot one for saving later.
absl::Status ReadShard(const SaveShard& shard, DType dtype, const Box& region,
                       std::span<std::byte> bytes);

}  // namespace shardkeep
