#include "server/catalog/piece_finder.h"

#include "common/status.h"
#include "server/base/threads.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/piece_read.h"

namespace shardkeep::server {
namespace {

// More than a run's merged packs usually number, and few enough to try for every piece.
constexpr size_t kMergedPacksTried = 8;

}  // namespace

// After many saves that each changed little, thousands of origins share a few packs.
PieceFinder::Index PieceFinder::AtHand(PieceId id) {
  for (const Index& pack : merged_) {
    if (pack->Find(id) != nullptr) return pack;
  }
  Index pack = indexes_.FindCached(project_, id.origin);
  if (!pack || pack->id() == id.origin) return pack;
  if (merged_.size() == kMergedPacksTried) merged_.pop_back();
  return *merged_.insert(merged_.begin(), std::move(pack));
}

void PieceFinder::Location::Describe(v1::PieceRead& read) const {
  read.set_pack_id(pack->id().Encode());
  read.set_offset_bytes(piece->offset_bytes);
  ToProto(piece->form, read.mutable_piece());
}

void PieceFinder::Expect(PieceId id) {
  const auto [found, is_new] = packs_.try_emplace(id.origin, nullptr);
  if (!is_new) return;
  found->second = AtHand(id);
  if (*found->second == nullptr) unread_.push_back(id.origin);
}

void PieceFinder::ReadExpected() {
  const std::vector<PackId> origins = std::exchange(unread_, {});
  // Each failure is kept for Find. One of the bucket's own also stops the rest from being tried.
  const absl::Status stopped = RunOverlapped(origins.size(), [&](size_t i) {
    const absl::StatusOr<Index>& read = packs_.at(origins[i]) = indexes_.Get(project_, origins[i]);
    return absl::IsDataLoss(read.status()) ? absl::OkStatus() : read.status();
  });
  for (const PackId origin : origins) {
    absl::StatusOr<Index>& index = packs_.at(origin);
    if (index.ok() && *index == nullptr) index = stopped;
  }
}

absl::StatusOr<PieceFinder::Location> PieceFinder::Find(const Piece& piece) {
  Expect(piece.id);
  if (!unread_.empty()) ReadExpected();
  const absl::StatusOr<Index>& found = packs_.at(piece.id.origin);
  RETURN_IF_ERROR(found.status());
  const PackIndex& pack = **found;
  const PackedPiece* packed = pack.Find(piece.id);
  if (packed == nullptr || packed->form.digest != piece.digest) {
    return Damaged("{} lacks a piece that it should hold", pack.name());
  }
  return Location{&pack, packed};
}

absl::StatusOr<Bytes> PieceFinder::Read(const Piece& piece, MutableBytes scratch) {
  for (std::optional<PackId> tried;; packs_.erase(piece.id.origin), merged_.clear()) {
    ASSIGN_OR_RETURN(const Location at, Find(piece));
    if (std::exchange(tried, at.pack->id()) == tried) return Damaged("{} is gone", at.pack->name());
    const absl::StatusOr<std::unique_ptr<ReadableFile>> file =
        indexes_.blobs().Open(at.pack->name());
    if (absl::IsNotFound(file.status())) continue;
    RETURN_IF_ERROR(file.status());
    const PieceRead read{.offset_bytes = at.piece->offset_bytes, .form = at.piece->form};
    const MutableBytes bytes = scratch.first(read.form.decoded_bytes);
    ElementReader reader;
    const absl::Status status = ReadElements(**file, read, reader, bytes);
    if (absl::IsNotFound(status)) continue;
    RETURN_IF_ERROR(status);
    return bytes;
  }
}

}  // namespace shardkeep::server
