#include "server/format/manifest.h"

#include <algorithm>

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

}  // namespace

PieceCut CutOf(const Layout& layout, uint32_t shard, int64_t length_bytes, int64_t piece_bytes) {
  if (!IsTensor(layout, shard)) return {Box::Whole({length_bytes}), 1, piece_bytes};
  return {layout.shard(shard).box, ElementBytes(layout.EntryOf(shard).dtype), piece_bytes};
}

Manifest::Manifest(std::shared_ptr<const Layout> layout, int64_t piece_bytes, PieceList pieces)
    : layout_(std::move(layout)), piece_bytes_(piece_bytes), pieces_(std::move(pieces)) {
  part_starts_.reserve(layout_->shard_count() + 1);
}

bool Manifest::AddPart(uint32_t shard, int64_t length_bytes, std::span<const int> ranks) {
  const uint32_t part = part_count();
  const bool is_copy = part >= layout_->shard_count();
  CHECK(is_copy || (shard == part && ranks.empty()));
  const bool is_tensor = IsTensor(*layout_, shard);
  if (is_tensor) {
    length_bytes =
        layout_->shard(shard).box.elements() * ElementBytes(layout_->EntryOf(shard).dtype);
  }
  const int64_t count = length_bytes <= piece_bytes_
                            ? std::min<int64_t>(length_bytes, 1)
                            : CutOf(*layout_, shard, length_bytes, piece_bytes_).count();
  if (std::cmp_greater(count, pieces_.size() - part_starts_.back())) return false;

  if (is_copy) {
    copies_.push_back({shard, {ranks.begin(), ranks.end()}});
    for (const int rank : ranks) differing_[shard][rank] = part;
  }
  if (!is_tensor) value_lengths_.emplace_back(part, length_bytes);
  logical_bytes_ += length_bytes;
  part_starts_.push_back(part_starts_.back() + count);
  return true;
}

std::string Manifest::EncodePieces() const {
  CHECK(part_count() >= layout_->shard_count() && part_starts_.back() == pieces_.size());
  v1::PieceTable table;
  table.set_piece_bytes(piece_bytes_);
  for (const Copy& copy : copies_) {
    v1::ShardCopy& out = *table.add_copies();
    out.set_shard(copy.shard);
    out.mutable_ranks()->Assign(copy.ranks.begin(), copy.ranks.end());
  }
  for (const auto& [part, length_bytes] : value_lengths_) table.add_value_lengths(length_bytes);
  return pieces_.Encode(std::move(table));
}

absl::StatusOr<Manifest> Manifest::Decode(std::shared_ptr<const Layout> layout,
                                          std::string_view encoded_pieces) {
  v1::PieceTable table;
  if (!table.ParseFromArray(encoded_pieces.data(), static_cast<int>(encoded_pieces.size())) ||
      table.piece_bytes() < kLargestElementBytes || table.piece_bytes() > kPieceBytes) {
    return Malformed();
  }
  ASSIGN_OR_RETURN(PieceList pieces, PieceList::Decode(table));
  Manifest manifest(std::move(layout), table.piece_bytes(), std::move(pieces));
  const size_t shard_count = manifest.layout().shard_count();

  int values = 0;
  const auto add = [&](uint32_t shard, std::span<const int> ranks) {
    int64_t length_bytes = 0;
    if (shard >= shard_count) return false;
    if (!IsTensor(manifest.layout(), shard)) {
      if (values == table.value_lengths_size()) return false;
      length_bytes = static_cast<int64_t>(table.value_lengths(values++));
    }
    return length_bytes >= 0 && manifest.AddPart(shard, length_bytes, ranks);
  };
  for (uint32_t shard = 0; shard < shard_count; ++shard) {
    if (!add(shard, {})) return Malformed();
  }
  for (const v1::ShardCopy& copy : table.copies()) {
    if (!add(copy.shard(), std::vector<int>(copy.ranks().begin(), copy.ranks().end()))) {
      return Malformed();
    }
  }
  if (manifest.part_starts_.back() != manifest.pieces_.size() ||
      values != table.value_lengths_size())
    return Malformed();
  return manifest;
}

PieceSets Manifest::Uses() const {
  PieceSets used;
  pieces_.AddTo(used);
  for (const PieceList& copy : stored_layout_.copies) copy.AddTo(used);
  return used;
}

int64_t Manifest::MemoryBytes() const {
  return pieces_.MemoryBytes() + std::ssize(part_starts_) * 4 + std::ssize(value_lengths_) * 16;
}

uint32_t Manifest::ShardOf(uint32_t part) const {
  return part < layout_->shard_count() ? part : copies_[part - layout_->shard_count()].shard;
}

int64_t Manifest::ValueLength(uint32_t part) const {
  if (IsTensor(*layout_, ShardOf(part))) return 0;
  return std::ranges::lower_bound(value_lengths_, std::pair<uint32_t, int64_t>(part, 0))->second;
}

bool Manifest::HasCopies(uint32_t begin, uint32_t end) const {
  const auto first = differing_.lower_bound(begin);
  return first != differing_.end() && first->first < end;
}

uint32_t Manifest::PartFor(uint32_t shard, std::optional<int> rank) const {
  const auto copies = rank ? differing_.find(shard) : differing_.end();
  if (copies == differing_.end()) return shard;
  const auto own = copies->second.find(*rank);
  return own == copies->second.end() ? shard : own->second;
}

PieceCut Manifest::Cut(uint32_t part) const {
  return CutOf(*layout_, ShardOf(part), ValueLength(part), piece_bytes_);
}

Box Manifest::BoxOf(uint32_t piece) const {
  const uint32_t part = std::ranges::upper_bound(part_starts_, piece) - part_starts_.begin() - 1;
  return Cut(part).Piece(piece - part_starts_[part]);
}

Dims Manifest::ShapeOf(uint32_t entry, std::optional<int> rank) const {
  const LayoutEntry& stored = layout_->entries()[entry];
  if (stored.entry.kind == EntryKind::kTensor) return stored.entry.shape;
  return {ValueLength(PartFor(stored.first_shard, rank))};
}

void Manifest::ForEachPiece(uint32_t entry, const Box& box, std::optional<int> rank,
                            absl::FunctionRef<void(uint32_t, const Box&, const Box&)> visit) const {
  if (box.empty()) return;
  const auto visit_shard = [&](uint32_t shard, const Box& region) {
    const uint32_t part = PartFor(shard, rank);
    const PieceCut cut = Cut(part);
    const auto [begin, end] = cut.Spanning(region);
    for (int64_t i = begin; i < end; ++i) {
      const Box piece_box = cut.Piece(i);
      if (const std::optional<Box> overlap = Intersect(piece_box, region)) {
        visit(FirstPieceOf(part) + i, piece_box, *overlap);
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
