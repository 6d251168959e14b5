// A checkpoint's contents: a layout, and the pieces that fill it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/digest.h"
#include "common/piece_cut.h"
#include "server/base/ids.h"
#include "server/format/layout.h"

namespace shardkeep::server {

struct Piece {
  PieceId id;
  Digest digest;
};

// How a shard is cut. `length_bytes` counts only for a value or a file.
PieceCut CutOf(const Layout& layout, uint32_t shard, int64_t length_bytes, int64_t piece_bytes);

// The data comes in parts: one for each shard of the layout, in order, and then one for each
// further copy of a shard whose replicas differed. Thread-safe once built.
class Manifest {
 public:
  Manifest(std::shared_ptr<const Layout> layout, int64_t piece_bytes)
      : layout_(std::move(layout)), piece_bytes_(piece_bytes) {}

  // Adds the next part. `ranks` are those that held a further copy, and empty for a shard's own.
  void AddPart(uint32_t shard, int64_t length_bytes, std::span<const Piece> pieces,
               std::span<const int> ranks = {});

  // The piece table. Decoding checks it against the layout, and is DATA_LOSS if they do not fit.
  std::string EncodePieces() const;
  static absl::StatusOr<Manifest> Decode(std::shared_ptr<const Layout> layout,
                                         std::string_view encoded_pieces);

  const Layout& layout() const { return *layout_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  uint32_t part_count() const { return parts_.size(); }
  int64_t MemoryBytes() const;
  // Every part's bytes.
  int64_t LogicalBytes() const;

  // The part that holds `rank`'s copy of a shard. With no rank, the lowest holder's.
  uint32_t PartFor(uint32_t shard, std::optional<int> rank) const;
  bool HasCopies(uint32_t shard) const { return differing_.contains(shard); }

  uint32_t ShardOf(uint32_t part) const { return parts_[part].shard; }
  int64_t LengthOf(uint32_t part) const { return parts_[part].length_bytes; }
  PieceCut Cut(uint32_t part) const;
  std::span<const Piece> PiecesOf(uint32_t part) const;

  // The shape of an entry as `rank` sees it: {length} for a value or a file.
  Dims ShapeOf(uint32_t entry, std::optional<int> rank) const;

  // Calls `visit` with each piece that overlaps `box` of an entry as `rank` sees it, the piece's
  // own box, and the overlap. The overlaps tile `box`, which lies inside ShapeOf(entry, rank).
  void ForEachPiece(
      uint32_t entry, const Box& box, std::optional<int> rank,
      absl::FunctionRef<void(const Piece&, const Box& piece_box, const Box& overlap)> visit) const;

 private:
  struct Part {
    uint32_t shard;
    uint32_t first_piece;
    int64_t length_bytes;
  };

  std::shared_ptr<const Layout> layout_;
  int64_t piece_bytes_;
  std::vector<Part> parts_;
  std::vector<Piece> pieces_;
  // For each further copy, in order, the ranks that held it.
  std::vector<std::vector<int>> copy_ranks_;
  // For each shard with further copies, the part of each rank that does not use the shard's own.
  absl::flat_hash_map<uint32_t, absl::flat_hash_map<int, uint32_t>> differing_;
};

}  // namespace shardkeep::server
