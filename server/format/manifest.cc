#include "server/format/manifest.h"

#include "common/limits.h"
#include "common/status.h"
#include "shardkeep/v1/storage.pb.h"

namespace shardkeep::server {
namespace {

constexpr int64_t kLargestElementBytes = 16;

bool IsTensor(const Layout& layout, uint32_t shard) {
  return layout.EntryOf(shard).kind == EntryKind::kTensor;
}

absl::Status Malformed() { return Damaged("its piece table is malformed"); }

absl::StatusOr<std::vector<Piece>> DecodePieces(const v1::PieceTable& table) {
  std::vector<PackId> origins;
  for (const std::string& encoded : table.origin_pack_ids()) {
    const absl::StatusOr<PackId> origin = PackId::Decode(encoded);
    if (!origin.ok()) return Malformed();
    origins.push_back(*origin);
  }
  const int count = table.piece_origins_size();
  const std::string_view digests = table.piece_digests();
  if (table.piece_slots_size() != count || digests.size() != count * Digest::kEncodedBytes) {
    return Malformed();
  }
  std::vector<Piece> pieces;
  pieces.reserve(count);
  for (int i = 0; i < count; ++i) {
    const absl::StatusOr<Digest> digest =
        Digest::Decode(digests.substr(i * Digest::kEncodedBytes, Digest::kEncodedBytes));
    if (!digest.ok() || table.piece_origins(i) >= origins.size() ||
        table.piece_slots(i) >= kMaxPackPieces) {
      return Malformed();
    }
    pieces.push_back({{origins[table.piece_origins(i)], table.piece_slots(i)}, *digest});
  }
  return pieces;
}

}  // namespace

PieceCut CutOf(const Layout& layout, uint32_t shard, int64_t length_bytes, int64_t piece_bytes) {
  if (!IsTensor(layout, shard)) return {Box::Whole({length_bytes}), 1, piece_bytes};
  return {layout.shards()[shard].box, ElementBytes(layout.EntryOf(shard).dtype), piece_bytes};
}

void Manifest::AddPart(uint32_t shard, int64_t length_bytes, std::span<const Piece> pieces,
                       std::span<const int> ranks) {
  const bool is_copy = parts_.size() >= layout_->shards().size();
  CHECK(is_copy || (shard == parts_.size() && ranks.empty()));
  if (is_copy) {
    copy_ranks_.emplace_back(ranks.begin(), ranks.end());
    for (const int rank : ranks) differing_[shard][rank] = parts_.size();
  }
  if (IsTensor(*layout_, shard)) {
    length_bytes =
        layout_->shards()[shard].box.elements() * ElementBytes(layout_->EntryOf(shard).dtype);
  }
  parts_.push_back({shard, static_cast<uint32_t>(pieces_.size()), length_bytes});
  pieces_.insert(pieces_.end(), pieces.begin(), pieces.end());
}

std::string Manifest::EncodePieces() const {
  CHECK(parts_.size() >= layout_->shards().size());
  v1::PieceTable table;
  table.set_piece_bytes(piece_bytes_);
  for (size_t i = 0; i < copy_ranks_.size(); ++i) {
    v1::ShardCopy& copy = *table.add_copies();
    copy.set_shard(parts_[layout_->shards().size() + i].shard);
    copy.mutable_ranks()->Assign(copy_ranks_[i].begin(), copy_ranks_[i].end());
  }
  for (const Part& part : parts_) {
    if (!IsTensor(*layout_, part.shard)) table.add_value_lengths(part.length_bytes);
  }
  absl::flat_hash_map<PackId, uint32_t> origins;
  std::string& digests = *table.mutable_piece_digests();
  digests.reserve(pieces_.size() * Digest::kEncodedBytes);
  for (const Piece& piece : pieces_) {
    const auto [origin, is_new] = origins.try_emplace(piece.id.origin, origins.size());
    if (is_new) table.add_origin_pack_ids(piece.id.origin.Encode());
    table.add_piece_origins(origin->second);
    table.add_piece_slots(piece.id.slot);
    digests += piece.digest.encoded();
  }
  return table.SerializeAsString();
}

absl::StatusOr<Manifest> Manifest::Decode(std::shared_ptr<const Layout> layout,
                                          std::string_view encoded_pieces) {
  v1::PieceTable table;
  if (!table.ParseFromArray(encoded_pieces.data(), static_cast<int>(encoded_pieces.size())) ||
      table.piece_bytes() < kLargestElementBytes || table.piece_bytes() > kPieceBytes) {
    return Malformed();
  }
  ASSIGN_OR_RETURN(const std::vector<Piece> pieces, DecodePieces(table));
  Manifest manifest(std::move(layout), table.piece_bytes());
  const size_t shard_count = manifest.layout().shards().size();
  manifest.pieces_.reserve(pieces.size());

  std::span<const Piece> left = pieces;
  int values = 0;
  const auto add = [&](uint32_t shard, std::span<const int> ranks) {
    int64_t length_bytes = 0;
    if (shard >= shard_count) return false;
    if (!IsTensor(manifest.layout(), shard)) {
      if (values == table.value_lengths_size()) return false;
      length_bytes = static_cast<int64_t>(table.value_lengths(values++));
    }
    if (length_bytes < 0) return false;
    const int64_t count =
        CutOf(manifest.layout(), shard, length_bytes, table.piece_bytes()).count();
    if (count > std::ssize(left)) return false;
    manifest.AddPart(shard, length_bytes, left.first(count), ranks);
    left = left.subspan(count);
    return true;
  };
  for (uint32_t shard = 0; shard < shard_count; ++shard) {
    if (!add(shard, {})) return Malformed();
  }
  for (const v1::ShardCopy& copy : table.copies()) {
    if (!add(copy.shard(), std::vector<int>(copy.ranks().begin(), copy.ranks().end()))) {
      return Malformed();
    }
  }
  if (!left.empty() || values != table.value_lengths_size()) return Malformed();
  return manifest;
}

int64_t Manifest::MemoryBytes() const {
  return static_cast<int64_t>(parts_.size() * sizeof(Part) + pieces_.size() * sizeof(Piece));
}

int64_t Manifest::LogicalBytes() const {
  int64_t bytes = 0;
  for (const Part& part : parts_) bytes += part.length_bytes;
  return bytes;
}

uint32_t Manifest::PartFor(uint32_t shard, std::optional<int> rank) const {
  const auto copies = rank ? differing_.find(shard) : differing_.end();
  if (copies == differing_.end()) return shard;
  const auto own = copies->second.find(*rank);
  return own == copies->second.end() ? shard : own->second;
}

PieceCut Manifest::Cut(uint32_t part) const {
  return CutOf(*layout_, parts_[part].shard, parts_[part].length_bytes, piece_bytes_);
}

std::span<const Piece> Manifest::PiecesOf(uint32_t part) const {
  const size_t end = part + 1 < parts_.size() ? parts_[part + 1].first_piece : pieces_.size();
  return std::span(pieces_).first(end).subspan(parts_[part].first_piece);
}

Dims Manifest::ShapeOf(uint32_t entry, std::optional<int> rank) const {
  const LayoutEntry& stored = layout_->entries()[entry];
  if (stored.entry.kind == EntryKind::kTensor) return stored.entry.shape;
  return {LengthOf(PartFor(stored.first_shard, rank))};
}

void Manifest::ForEachPiece(
    uint32_t entry, const Box& box, std::optional<int> rank,
    absl::FunctionRef<void(const Piece&, const Box&, const Box&)> visit) const {
  if (box.empty()) return;
  const auto visit_shard = [&](uint32_t shard, const Box& region) {
    const uint32_t part = PartFor(shard, rank);
    const PieceCut cut = Cut(part);
    const auto [begin, end] = cut.Spanning(region);
    for (int64_t i = begin; i < end; ++i) {
      const Box piece_box = cut.Piece(i);
      if (const std::optional<Box> overlap = Intersect(piece_box, region)) {
        visit(PiecesOf(part)[i], piece_box, *overlap);
      }
    }
  };
  const LayoutEntry& stored = layout_->Stored(entry);
  if (stored.entry.kind == EntryKind::kTensor) {
    layout_->ForEachOverlap(stored, box, visit_shard);
  } else {
    visit_shard(stored.first_shard, box);
  }
}

}  // namespace shardkeep::server
