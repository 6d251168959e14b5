// A long list of pieces, in little memory.
#pragma once

#include <cstdint>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/digest.h"
#include "server/base/ids.h"
#include "server/base/slot_set.h"

namespace shardkeep::v1 {
class PieceTable;
}  // namespace shardkeep::v1

namespace shardkeep::server {

struct Piece {
  PieceId id;
  Digest digest;
};

// Millions of pieces come from a few thousand packs, so a piece has only its origin's number.
class PieceList {
 public:
  // Consecutive pieces in one of several lists.
  struct Run {
    uint32_t list;
    uint32_t first;
    uint32_t count;
  };
  // The runs, end to end. Far quicker than Add where they come from many lists in turn.
  static PieceList Gather(std::span<const PieceList* const> lists, std::span<const Run> runs);

  // These two deal with the table's fields from `origin_pack_ids` on. A misfit is DATA_LOSS.
  static absl::StatusOr<PieceList> Decode(const v1::PieceTable& table);
  std::string Encode(v1::PieceTable table) const;

  void Add(const Piece& piece);
  void Reserve(size_t pieces) { pieces_.reserve(pieces); }

  size_t size() const { return pieces_.size(); }
  Piece operator[](size_t i) const {
    return {{origins_[pieces_[i].origin], pieces_[i].slot}, pieces_[i].digest};
  }
  auto Range(size_t begin, size_t end) const {
    return std::views::transform(std::views::iota(begin, end),
                                 [this](size_t i) { return (*this)[i]; });
  }
  // Adds them all to `sets`.
  void AddTo(PieceSets& sets) const;
  int64_t MemoryBytes() const;

 private:
  struct Short {
    uint32_t origin;
    uint32_t slot;
    Digest digest;
  };

  uint32_t NumberOf(PackId origin);

  std::vector<Short> pieces_;
  std::vector<PackId> origins_;
  absl::flat_hash_map<PackId, uint32_t> origin_numbers_;
};

}  // namespace shardkeep::server
