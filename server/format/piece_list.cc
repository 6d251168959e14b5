#include "server/format/piece_list.h"

#include "common/limits.h"
#include "common/status.h"
#include "shardkeep/v1/storage.pb.h"

namespace shardkeep::server {

absl::StatusOr<PieceList> PieceList::Decode(const v1::PieceTable& table) {
  const absl::Status malformed = Damaged("its list of pieces is malformed");
  PieceList list;
  for (const std::string& encoded : table.origin_pack_ids()) {
    const absl::StatusOr<PackId> origin = PackId::Decode(encoded);
    if (!origin.ok()) return malformed;
    list.origin_numbers_.try_emplace(*origin, list.origins_.size());
    list.origins_.push_back(*origin);
  }
  const int count = table.piece_origins_size();
  const std::string_view digests = table.piece_digests();
  if (table.piece_slots_size() != count || digests.size() != count * Digest::kEncodedBytes) {
    return malformed;
  }
  list.Reserve(count);
  for (int i = 0; i < count; ++i) {
    const absl::StatusOr<Digest> digest =
        Digest::Decode(digests.substr(i * Digest::kEncodedBytes, Digest::kEncodedBytes));
    if (!digest.ok() || table.piece_origins(i) >= list.origins_.size() ||
        table.piece_slots(i) >= kMaxPackPieces) {
      return malformed;
    }
    list.pieces_.push_back({table.piece_origins(i), table.piece_slots(i), *digest});
  }
  return list;
}

void PieceList::EncodeInto(v1::PieceTable& table) const {
  for (const PackId origin : origins_) table.add_origin_pack_ids(origin.Encode());
  table.mutable_piece_origins()->Reserve(static_cast<int>(size()));
  table.mutable_piece_slots()->Reserve(static_cast<int>(size()));
  std::string& digests = *table.mutable_piece_digests();
  digests.reserve(size() * Digest::kEncodedBytes);
  for (const Short& piece : pieces_) {
    table.add_piece_origins(piece.origin);
    table.add_piece_slots(piece.slot);
    digests += piece.digest.encoded();
  }
}

void PieceList::Add(const Piece& piece) {
  const auto [origin, is_new] = origin_numbers_.try_emplace(piece.id.origin, origins_.size());
  if (is_new) origins_.push_back(piece.id.origin);
  pieces_.push_back({origin->second, piece.id.slot, piece.digest});
}

void PieceList::AddTo(PieceSets& sets) const {
  std::vector<SlotSet*> by_number(origins_.size());
  for (const Short& piece : pieces_) {
    SlotSet*& slots = by_number[piece.origin];
    if (slots == nullptr) slots = &sets[origins_[piece.origin]];
    slots->Add(piece.slot);
  }
}

int64_t PieceList::MemoryBytes() const {
  return static_cast<int64_t>(pieces_.size() * sizeof(Short) +
                              origins_.size() * 3 * sizeof(PackId));
}

}  // namespace shardkeep::server
