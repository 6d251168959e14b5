#include "server/upkeep/inspector.h"

#include "common/limits.h"
#include "common/status.h"
#include "server/base/logging.h"
#include "server/storage/blob_names.h"
#include "server/storage/pack.h"

namespace shardkeep {

absl::StatusOr<Inspection> Inspector::Read(const v1::PackRecord& pack, const PieceSets& pieces,
                                           const Pace& pace) {
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(pack.pack_id()));
  const absl::StatusOr<std::unique_ptr<ReadableFile>> file =
      blobs_.Open(PackName(pack.project(), id));
  if (file.ok()) (*file)->DropCache();
  const absl::StatusOr<PackIndex> index =
      file.ok() ? PackIndex::Read(blobs_, pack.project(), id) : file.status();
  if (absl::IsNotFound(index.status()) || absl::IsDataLoss(index.status()))
    return Inspection{pieces};
  RETURN_IF_ERROR(index.status());

  Inspection found;
  PieceSets sound;
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  for (const PackedPiece& piece : index->pieces()) {
    const auto wanted = pieces.find(piece.id.origin);
    if (wanted == pieces.end() || !wanted->second.Has(piece.id.slot)) continue;
    const absl::Status read = ReadStoredPiece(**file, piece.offset_bytes, piece.form,
                                              {scratch.get(), piece.form.length_bytes});
    if (read.ok()) sound[piece.id.origin].Add(piece.id.slot);
    if (!absl::IsDataLoss(read) && !absl::IsNotFound(read)) RETURN_IF_ERROR(read);
    found.read_bytes += piece.form.length_bytes;
    metrics_.verified_bytes += piece.form.length_bytes;
    RETURN_IF_ERROR(pace(piece.form.length_bytes));
  }
  (*file)->DropCache();  // Leave the cache to what trainers read.
  for (auto [origin, slots] : pieces) {
    slots.RemoveAll(sound[origin]);
    if (!slots.empty()) found.damaged[origin] = std::move(slots);
  }
  return found;
}

absl::StatusOr<std::optional<Inspection>> Inspector::Inspect(const v1::PackRecord& pack,
                                                             const PieceSets& pieces,
                                                             const Pace& pace) {
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(pack.pack_id()));
  ASSIGN_OR_RETURN(Inspection found, Read(pack, pieces, pace));
  const absl::Status recorded = ledger_.Append(Need::kEssential, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> current, catalog_.FindPack(id));
    if (!current) return absl::OkStatus();
    for (const auto& [origin, inspected] : pieces) {
      ASSIGN_OR_RETURN(const SlotSet known, catalog_.DamagedSlots(origin));
      SlotSet damaged = known;
      damaged.RemoveAll(inspected);
      if (found.damaged.contains(origin)) damaged.AddAll(found.damaged[origin]);
      if (damaged == known) continue;
      v1::PieceSet& set = *record.mutable_damage()->add_pieces();
      set.set_origin_pack_id(origin.Encode());
      set.set_slots(damaged.bits());
      Log(damaged.empty() ? Level::kInfo : Level::kError, "pack inspected",
          {{"pack", PackName(pack.project(), id)}, {"damaged_pieces", damaged.size()}});
    }
    return absl::OkStatus();
  });
  // A read-only server still says what it found, and saves nothing that could reuse it.
  if (GetErrorInfo(recorded).reason != Reason::kReadOnly) RETURN_IF_ERROR(recorded);
  ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> current, catalog_.FindPack(id));
  if (!current) return std::nullopt;
  return found;
}

absl::Status Inspector::InspectLive(PackId pack, const Pace& pace) {
  ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> record, catalog_.FindPack(pack));
  if (!record) return absl::OkStatus();
  ASSIGN_OR_RETURN(const PieceSets live, catalog_.LivePieces(*record));
  return Inspect(*record, live, pace).status();
}

absl::Status Inspector::InspectReported(std::string_view project, PackId pack) {
  ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> record, catalog_.FindPack(pack));
  return record && record->project() == project ? InspectLive(pack) : absl::OkStatus();
}

absl::Status Inspector::Glance(PackId origin) {
  ASSIGN_OR_RETURN(const PackId home, catalog_.HomeOf(origin));
  ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> record, catalog_.FindPack(home));
  if (!record) return absl::OkStatus();  // Compaction has just moved it, checking every piece.
  const absl::StatusOr<std::unique_ptr<ReadableFile>> file =
      blobs_.Open(PackName(record->project(), home));
  if (file.ok() && std::cmp_equal((*file)->size_bytes(), record->size_bytes())) {
    return absl::OkStatus();
  }
  return absl::IsUnavailable(file.status()) ? file.status() : InspectLive(home);
}

void Inspector::NoteManifest(ManifestId id, bool damaged) {
  const MutexLock lock(mu_);
  if (damaged) {
    damaged_manifests_.insert(id);
  } else {
    damaged_manifests_.erase(id);
  }
}

absl::StatusOr<int64_t> Inspector::CountDamagedManifests() {
  const MutexLock lock(mu_);
  for (auto id = damaged_manifests_.begin(); id != damaged_manifests_.end();) {
    ASSIGN_OR_RETURN(const std::optional<v1::ManifestRow> row, catalog_.FindManifest(*id));
    id = row ? std::next(id) : damaged_manifests_.erase(id);
  }
  return std::ssize(damaged_manifests_);
}

}  // namespace shardkeep
