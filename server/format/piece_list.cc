#include "server/format/piece_list.h"

#include <optional>

#include "common/limits.h"
#include "common/status.h"
#include "shardkeep/v1/storage.pb.h"
#include "transport/frame.h"

namespace shardkeep::server {

PieceList PieceList::Gather(std::span<const PieceList* const> lists, std::span<const Run> runs) {
  // With a thousand lists, whatever is looked up in one of them for each piece misses the CPU's
  // caches. So all but the pieces themselves is kept side by side here.
  struct Source {
    std::span<const Short> pieces;
    std::vector<std::optional<uint32_t>> numbers;  // Ours, for its origins.
  };
  std::vector<Source> sources;
  size_t most_pieces = 0;
  for (const PieceList* list : lists) {
    sources.emplace_back(list->pieces_).numbers.resize(list->origins_.size());
    most_pieces += list->size();
  }
  PieceList all;
  all.Reserve(most_pieces);
  for (const Run& run : runs) {
    Source& source = sources[run.list];
    for (const Short& piece : source.pieces.subspan(run.first, run.count)) {
      std::optional<uint32_t>& number = source.numbers[piece.origin];
      if (!number) number = all.NumberOf(lists[run.list]->origins_[piece.origin]);
      all.pieces_.emplace_back(piece).origin = *number;
    }
  }
  return all;
}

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

std::string PieceList::Encode(v1::PieceTable table) const {
  for (const PackId origin : origins_) table.add_origin_pack_ids(origin.Encode());
  table.mutable_piece_origins()->Reserve(static_cast<int>(size()));
  table.mutable_piece_slots()->Reserve(static_cast<int>(size()));
  for (const Short& piece : pieces_) {
    table.add_piece_origins(piece.origin);
    table.add_piece_slots(piece.slot);
  }
  // The digests are most of the table, and its last field. They go straight into the encoding.
  const size_t digests_bytes = size() * Digest::kEncodedBytes;
  const std::string head = FieldHead(v1::PieceTable::kPieceDigestsFieldNumber, digests_bytes);
  std::string encoded;
  encoded.reserve(table.ByteSizeLong() + head.size() + digests_bytes);
  table.AppendToString(&encoded);
  if (!pieces_.empty()) encoded += head;
  for (const Short& piece : pieces_) encoded += piece.digest.encoded();
  return encoded;
}

void PieceList::Add(const Piece& piece) {
  pieces_.push_back({NumberOf(piece.id.origin), piece.id.slot, piece.digest});
}

uint32_t PieceList::NumberOf(PackId origin) {
  if (!pieces_.empty() && origins_[pieces_.back().origin] == origin) return pieces_.back().origin;
  const auto [number, is_new] = origin_numbers_.try_emplace(origin, origins_.size());
  if (is_new) origins_.push_back(origin);
  return number->second;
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
