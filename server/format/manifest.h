// A checkpoint's contents: a layout, and the pieces that fill it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/piece_cut.h"
#include "server/format/layout.h"
#include "server/format/piece_list.h"

namespace shardkeep::server {

// How a manifest's layout is stored.
struct StoredLayout {
  // Of its encoding.
  std::string sha256;
  // Each is the whole encoding, in order. There are none if it lies in the manifest's own blob.
  std::vector<PieceList> copies = {};
};

// How a shard is cut. `length_bytes` counts only for a value or a file.
PieceCut CutOf(const Layout& layout, uint32_t shard, int64_t length_bytes, int64_t piece_bytes);

// The data comes in parts: one for each shard of the layout, in order, and then one for each
// further copy of a shard whose replicas differed. Thread-safe once built.
class Manifest {
 public:
  // `pieces` are those of all the parts, which are then added in order.
  Manifest(std::shared_ptr<const Layout> layout, int64_t piece_bytes, PieceList pieces);

  // Adds the next part. `ranks` are those that held a further copy, and empty for a shard's own.
  // False if too few pieces are left for it.
  bool AddPart(uint32_t shard, int64_t length_bytes, std::span<const int> ranks = {});
  void SetStoredLayout(StoredLayout stored) { stored_layout_ = std::move(stored); }

  // The piece table. Decoding checks it against the layout, and is DATA_LOSS if they do not fit.
  std::string EncodePieces() const;
  static absl::StatusOr<Manifest> Decode(std::shared_ptr<const Layout> layout,
                                         std::string_view encoded_pieces);

  const Layout& layout() const { return *layout_; }
  const StoredLayout& stored_layout() const { return stored_layout_; }
  int64_t piece_bytes() const { return piece_bytes_; }
  const PieceList& pieces() const { return pieces_; }
  // Every piece that must stay in the store, those of the layout too.
  PieceSets Uses() const;
  uint32_t part_count() const { return part_starts_.size() - 1; }
  int64_t MemoryBytes() const;
  // Every part's bytes.
  int64_t LogicalBytes() const { return logical_bytes_; }

  // The part that holds `rank`'s copy of a shard. With no rank, the lowest holder's.
  uint32_t PartFor(uint32_t shard, std::optional<int> rank) const;
  // Whether any shard from `begin` up to `end` has further copies.
  bool HasCopies(uint32_t begin, uint32_t end) const;

  uint32_t ShardOf(uint32_t part) const;
  PieceCut Cut(uint32_t part) const;
  // These deal in indexes into pieces().
  Box BoxOf(uint32_t piece) const;
  uint32_t FirstPieceOf(uint32_t part) const { return part_starts_[part]; }
  auto PiecesOf(uint32_t part) const {
    return pieces_.Range(part_starts_[part], part_starts_[part + 1]);
  }

  // The shape of an entry as `rank` sees it: {length} for a value or a file.
  Dims ShapeOf(uint32_t entry, std::optional<int> rank) const;

  // Calls `visit` with the index of each piece that overlaps `box` of an entry as `rank` sees it,
  // the piece's own box, and the overlap. The overlaps tile `box`, which lies inside ShapeOf(entry,
  // rank).
  void ForEachPiece(
      uint32_t entry, const Box& box, std::optional<int> rank,
      absl::FunctionRef<void(uint32_t piece, const Box& piece_box, const Box& overlap)> visit)
      const;

 private:
  struct Copy {
    uint32_t shard;
    std::vector<int> ranks;  // That held it.
  };

  // 0 for a part of a tensor.
  int64_t ValueLength(uint32_t part) const;

  std::shared_ptr<const Layout> layout_;
  StoredLayout stored_layout_;
  int64_t piece_bytes_;
  PieceList pieces_;
  std::vector<uint32_t> part_starts_ = {0};  // Each part's first piece, and then the end.
  // By part, in ascending order, for the values and files.
  std::vector<std::pair<uint32_t, int64_t>> value_lengths_;
  int64_t logical_bytes_ = 0;
  std::vector<Copy> copies_;  // The parts after those of the shards.
  // For each shard with further copies, the part of each rank that does not use the shard's own.
  std::map<uint32_t, absl::flat_hash_map<int, uint32_t>> differing_;
};

}  // namespace shardkeep::server
