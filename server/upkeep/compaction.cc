#include "server/upkeep/compaction.h"

#include "common/status.h"

namespace shardkeep::server {
namespace {

absl::Status CopyLive(const SparsePack& pack, BlobStore& blobs, PackWriter& writer,
                      const Pace& pace) {
  const absl::StatusOr<std::unique_ptr<ReadableFile>> file = blobs.Open(pack.index->name());
  if (absl::IsNotFound(file.status())) return Damaged("{} is gone", pack.index->name());
  RETURN_IF_ERROR(file.status());
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  for (const PackedPiece& piece : pack.index->pieces()) {
    const auto live = pack.live.find(piece.id.origin);
    if (live == pack.live.end() || !live->second.Has(piece.id.slot)) continue;
    const MutableBytes bytes(scratch.get(), piece.form.length_bytes);
    RETURN_IF_ERROR(ReadStoredPiece(**file, piece.offset_bytes, piece.form, bytes));
    RETURN_IF_ERROR(writer.StartPiece(piece.id, piece.form));
    RETURN_IF_ERROR(writer.Append(bytes));
    RETURN_IF_ERROR(pace(piece.form.length_bytes));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> Compact(std::span<const SparsePack> packs, BlobStore& blobs,
                                const Catalog& catalog, Ledger& ledger, Inspector& inspector,
                                const Pace& pace) {
  ASSIGN_OR_RETURN(PackWriter writer, PackWriter::Create(blobs, packs.front().record.project(),
                                                         PackId::New(SaveId{}), Reserve::kMayUse));
  for (const SparsePack& pack : packs) {
    const absl::Status copied = CopyLive(pack, blobs, writer, pace);
    if (absl::IsDataLoss(copied)) RETURN_IF_ERROR(inspector.InspectLive(pack.index->id(), pace));
    RETURN_IF_ERROR(copied);
  }
  ASSIGN_OR_RETURN(const PackIndex sealed, std::move(writer).Seal());

  RETURN_IF_ERROR(ledger.Append(Reserve::kMayUse, [&](v1::LogRecord& record) {
    for (const SparsePack& pack : packs) {
      record.mutable_compaction()->add_replaced_pack_ids(pack.record.pack_id());
      if (pack.live_pieces == pack.record.pieces()) continue;  // Nothing is left behind.
      // A commit can only reuse what a leased manifest kept live, so this never fails. But being
      // wrong about that would lose data.
      ASSIGN_OR_RETURN(const PieceSets live, catalog.LivePieces(pack.record));
      for (auto [origin, slots] : live) {
        if (pack.live.contains(origin)) slots.RemoveAll(pack.live.at(origin));
        if (!slots.empty()) return absl::InternalError("a dead piece came back to life");
      }
    }
    *record.mutable_compaction()->mutable_pack() = sealed.Summary();
    return absl::OkStatus();
  }));
  return sealed.size_bytes();
}

}  // namespace shardkeep::server
