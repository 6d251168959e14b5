#include "server/catalog/content_index.h"

#include "common/status.h"
#include "server/storage/blob_names.h"
#include "server/storage/record.h"
#include "transport/piece_read.h"

namespace shardkeep::server {
namespace {

// More than a run's merged packs usually number, and few enough to try for every piece.
constexpr size_t kMergedPacksTried = 8;

int64_t ManifestBytes(const Manifest& manifest) {
  return manifest.MemoryBytes() + manifest.layout().MemoryBytes();
}

int64_t IndexBytes(const PackIndex& index) {
  return std::ssize(index.pieces()) * sizeof(PackedPiece);
}

}  // namespace

ContentIndex::ContentIndex(BlobStore& blobs, const Catalog& catalog, Leases& leases,
                           int64_t cache_bytes)
    : blobs_(blobs),
      catalog_(catalog),
      leases_(leases),
      layouts_(cache_bytes / 4),
      manifests_(cache_bytes / 2),
      packs_(cache_bytes / 4) {}

absl::StatusOr<OpenedCheckpoint> ContentIndex::Open(const CheckpointName& name) {
  for (uint64_t tried = 0;;) {
    ASSIGN_OR_RETURN(v1::Checkpoint checkpoint, catalog_.Get(name));
    absl::StatusOr<LeasedManifest> leased =
        Open(name.project(), ManifestId{checkpoint.manifest_id()});
    if (leased.ok()) return OpenedCheckpoint{*std::move(leased), std::move(checkpoint)};
    if (!absl::IsNotFound(leased.status())) return Annotate(leased.status(), checkpoint.name());
    // It was replaced and collected between the two steps, unless the name still says the same.
    if (std::exchange(tried, checkpoint.version()) == tried) {
      return Damaged("{}: the catalog has no record of its manifest", checkpoint.name());
    }
  }
}

absl::StatusOr<LeasedManifest> ContentIndex::Open(std::string_view project, ManifestId id) {
  auto lease = std::make_shared<const Lease>(leases_, id);
  RETURN_IF_ERROR(leases_.Confirm(id));
  ASSIGN_OR_RETURN(const std::optional<v1::ManifestRow> row, catalog_.FindManifest(id));
  if (!row || row->project() != project) {
    return NotFound("it was deleted, and collected after this load's lease ran out");
  }
  ASSIGN_OR_RETURN(std::shared_ptr<const Manifest> manifest,
                   manifests_.FindOrLoad(id, [&] { return ReadManifest(id); }, ManifestBytes));
  return LeasedManifest{id, std::move(manifest), std::move(lease)};
}

absl::StatusOr<LeasedManifest> ContentIndex::Put(std::shared_ptr<const Manifest> manifest,
                                                 const std::string& encoded_layout) {
  const ManifestId id{RandomId()};
  auto lease = std::make_shared<const Lease>(leases_, id);
  v1::Manifest record;
  record.set_manifest_id(Number(id));
  record.set_layout(encoded_layout);
  record.set_pieces(manifest->EncodePieces());
  RETURN_IF_ERROR(
      PutRecord(blobs_, ManifestName(id), RecordKind::kManifest, record, Reserve::kKeep));
  manifests_.Insert(id, manifest, ManifestBytes(*manifest));
  return LeasedManifest{id, std::move(manifest), std::move(lease)};
}

absl::StatusOr<std::shared_ptr<const Manifest>> ContentIndex::ReadManifest(ManifestId id) {
  const std::string name = ManifestName(id);
  v1::Manifest record;
  const absl::Status read = GetRecord(blobs_, name, RecordKind::kManifest, &record);
  if (absl::IsNotFound(read)) return Damaged("{} is gone", name);
  RETURN_IF_ERROR(read);
  if (record.manifest_id() != Number(id)) return Damaged("{}: it holds another manifest", name);

  const absl::StatusOr<std::shared_ptr<const Layout>> layout = layouts_.FindOrLoad(
      Sha256(record.layout()), [&] { return Layout::Decode(record.layout()); },
      [](const Layout& decoded) { return decoded.MemoryBytes(); });
  if (!layout.ok()) return Annotate(layout.status(), name);
  absl::StatusOr<Manifest> manifest = Manifest::Decode(*layout, record.pieces());
  if (!manifest.ok()) return Annotate(manifest.status(), name);
  return std::make_shared<const Manifest>(*std::move(manifest));
}

absl::StatusOr<std::shared_ptr<const PackIndex>> ContentIndex::PackFor(std::string_view project,
                                                                       PackId origin) {
  for (std::optional<PackId> tried;;) {
    ASSIGN_OR_RETURN(const PackId home, catalog_.HomeOf(origin));
    const std::string name = PackName(project, home);
    if (std::exchange(tried, home) == home) return Damaged("{} is gone", name);
    const auto read = [&]() -> absl::StatusOr<std::shared_ptr<const PackIndex>> {
      ASSIGN_OR_RETURN(PackIndex index, PackIndex::Read(blobs_, project, home));
      return std::make_shared<const PackIndex>(std::move(index));
    };
    absl::StatusOr<std::shared_ptr<const PackIndex>> index =
        packs_.FindOrLoad(name, read, IndexBytes);
    if (!absl::IsNotFound(index.status())) return index;  // Compaction may just have replaced it.
  }
}

void ContentIndex::Remember(const std::shared_ptr<const PackIndex>& index) {
  packs_.Insert(index->name(), index, IndexBytes(*index));
}

// After many saves that each changed little, thousands of origins share a few packs.
absl::StatusOr<std::shared_ptr<const PackIndex>> PieceFinder::PackFor(PieceId id) {
  for (const std::shared_ptr<const PackIndex>& pack : merged_) {
    if (pack->Find(id) != nullptr) return pack;
  }
  ASSIGN_OR_RETURN(std::shared_ptr<const PackIndex> pack, contents_.PackFor(project_, id.origin));
  if (pack->id() == id.origin) return pack;
  if (merged_.size() == kMergedPacksTried) merged_.pop_back();
  return *merged_.insert(merged_.begin(), std::move(pack));
}

absl::StatusOr<PieceFinder::Location> PieceFinder::Find(const Piece& piece) {
  const auto [found, is_new] = packs_.try_emplace(piece.id.origin);
  if (is_new) found->second = PackFor(piece.id);
  RETURN_IF_ERROR(found->second.status());
  const PackIndex& pack = **found->second;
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
        contents_.blobs().Open(at.pack->name());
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
