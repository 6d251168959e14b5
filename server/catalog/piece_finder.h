// Finds many of a leased manifest's pieces, with at most one lookup for each origin.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/catalog/pack_indexes.h"
#include "server/format/piece_list.h"

namespace shardkeep::v1 {
class PieceRead;
}  // namespace shardkeep::v1

namespace shardkeep::server {

// Compaction makes its answers stale, so do not keep it long. Use it from one thread.
class PieceFinder {
 public:
  struct Location {
    // As a read of the whole piece.
    void Describe(v1::PieceRead& read) const;

    const PackIndex* pack;
    const PackedPiece* piece;
  };

  PieceFinder(PackIndexes& indexes, std::string_view project)
      : indexes_(indexes), project_(project) {}

  // Lets ReadExpected read the indexes that many pieces need all at once, where Find would wait for
  // each in turn.
  void Expect(PieceId id);
  size_t unread_packs() const { return unread_.size(); }
  void ReadExpected();

  // DATA_LOSS if its pack is damaged or gone, or does not hold it.
  absl::StatusOr<Location> Find(const Piece& piece);

  // Finds and reads a piece, even if it is moving. It is in `scratch`, which has kPieceBytes.
  absl::StatusOr<Bytes> Read(const Piece& piece, MutableBytes scratch);

 private:
  using Index = std::shared_ptr<const PackIndex>;

  // Null if that would take a read.
  Index AtHand(PieceId id);

  PackIndexes& indexes_;
  const std::string project_;
  absl::flat_hash_map<PackId, absl::StatusOr<Index>> packs_;  // By origin.
  std::vector<Index> merged_;                                 // Those of them that were found last.
  std::vector<PackId> unread_;
};

}  // namespace shardkeep::server
