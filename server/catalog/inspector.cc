#include "server/catalog/inspector.h"

#include "common/limits.h"
#include "common/status.h"
#include "server/base/logging.h"
#include "server/base/threads.h"
#include "server/storage/blob_names.h"
#include "server/storage/pack.h"

namespace shardkeep::server {
namespace {

bool Explains(const Findings& found, std::optional<int64_t> offset_bytes) {
  return !found.damaged.empty() && (found.damaged_offsets.empty() || !offset_bytes ||
                                    found.damaged_offsets.contains(*offset_bytes));
}

}  // namespace

absl::StatusOr<Findings> Inspector::Read(const v1::PackRecord& pack, const PieceSets& pieces,
                                         const Pace& pace) {
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(pack.pack_id()));
  const absl::StatusOr<std::unique_ptr<ReadableFile>> file =
      blobs_.Open(PackName(pack.project(), id));
  if (file.ok()) (*file)->DropCache();
  const absl::StatusOr<PackIndex> index =
      file.ok() ? PackIndex::Read(blobs_, pack.project(), id) : file.status();
  if (absl::IsNotFound(index.status()) || absl::IsDataLoss(index.status())) return Findings{pieces};
  RETURN_IF_ERROR(index.status());

  Findings found;
  PieceSets sound;
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  for (const PackedPiece& piece : index->pieces()) {
    const auto wanted = pieces.find(piece.id.origin);
    if (wanted == pieces.end() || !wanted->second.Has(piece.id.slot)) continue;
    const absl::Status read = ReadStoredPiece(**file, piece.offset_bytes, piece.form,
                                              {scratch.get(), piece.form.length_bytes});
    if (read.ok()) sound[piece.id.origin].Add(piece.id.slot);
    if (!absl::IsDataLoss(read) && !absl::IsNotFound(read)) RETURN_IF_ERROR(read);
    if (!read.ok()) found.damaged_offsets.insert(piece.offset_bytes);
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

absl::Status Inspector::Record(const v1::PackRecord& pack, const PieceSets& inspected,
                               const PieceSets& damaged) {
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(pack.pack_id()));
  v1::LogRecord news;
  const auto decide = [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> current, catalog_.FindPack(id));
    if (!current) return absl::OkStatus();
    for (const auto& [origin, slots] : inspected) {
      ASSIGN_OR_RETURN(const SlotSet known, catalog_.DamagedSlots(origin));
      SlotSet now = known;
      now.RemoveAll(slots);
      if (damaged.contains(origin)) now.AddAll(damaged.at(origin));
      if (now == known) continue;
      v1::PieceSet& set = *record.mutable_damage()->add_pieces();
      set.set_origin_pack_id(origin.Encode());
      set.set_slots(now.bits());
    }
    return absl::OkStatus();
  };
  // Most inspections find nothing new, and so need not wait for the log.
  RETURN_IF_ERROR(decide(news));
  if (!news.has_damage()) return absl::OkStatus();
  int64_t count = 0;
  for (const auto& [origin, slots] : damaged) count += slots.size();
  Log(count == 0 ? Level::kInfo : Level::kError, "pack inspected",
      {{"pack", PackName(pack.project(), id)}, {"damaged_pieces", count}});
  return ledger_.Append(Reserve::kMayUse, decide);
}

absl::StatusOr<std::optional<Findings>> Inspector::Inspect(const v1::PackRecord& pack,
                                                           const PieceSets& pieces,
                                                           const Pace& pace) {
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(pack.pack_id()));
  ASSIGN_OR_RETURN(Findings found, Read(pack, pieces, pace));
  const absl::Status recorded = Record(pack, pieces, found.damaged);
  reported_.Erase(id);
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

absl::Status Inspector::InspectReported(std::string_view project, PackId pack,
                                        std::optional<int64_t> offset_bytes) {
  ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> record, catalog_.FindPack(pack));
  if (!record || record->project() != project) return absl::OkStatus();
  if (const auto earlier = reported_.Find(pack); earlier && !Explains(*earlier, offset_bytes)) {
    reported_.Erase(pack, earlier.get());
  }
  const auto inspect = [&]() -> absl::StatusOr<std::shared_ptr<const Findings>> {
    ASSIGN_OR_RETURN(const PieceSets live, catalog_.LivePieces(*record));
    ASSIGN_OR_RETURN(std::optional<Findings> found, Inspect(*record, live, FullSpeed));
    return std::make_shared<const Findings>(std::move(found).value_or(Findings()));
  };
  const auto bytes = [](const Findings& found) {
    return 64 * (std::ssize(found.damaged) + std::ssize(found.damaged_offsets));
  };
  return reported_.FindOrLoad(pack, inspect, bytes).status();
}

absl::Status Inspector::Glance(std::span<const PackId> origins) {
  std::set<PackId> homes;
  for (const PackId origin : origins) {
    ASSIGN_OR_RETURN(const PackId home, catalog_.HomeOf(origin));
    homes.insert(home);
  }
  const std::vector<PackId> packs(homes.begin(), homes.end());
  return RunOverlapped(packs.size(), [&](size_t i) { return GlanceAt(packs[i]); });
}

absl::Status Inspector::GlanceAt(PackId home) {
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
  std::set<ManifestId> noted;
  {
    const MutexLock lock(mu_);
    noted = damaged_manifests_;
  }
  int64_t count = 0;
  for (const ManifestId id : noted) {
    ASSIGN_OR_RETURN(const std::optional<v1::ManifestRow> row, catalog_.FindManifest(id));
    row ? void(++count) : NoteManifest(id, /*damaged=*/false);
  }
  return count;
}

}  // namespace shardkeep::server
