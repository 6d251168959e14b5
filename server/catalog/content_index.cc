#include "server/catalog/content_index.h"

#include "common/limits.h"
#include "common/status.h"
#include "server/catalog/piece_finder.h"
#include "server/storage/blob_names.h"
#include "server/storage/record.h"

namespace shardkeep::server {
namespace {

int64_t ManifestBytes(const Manifest& manifest) {
  return manifest.MemoryBytes() + manifest.layout().MemoryBytes();
}

absl::StatusOr<std::string> ReadCopy(const PieceList& copy, PieceFinder& finder) {
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  std::string encoded;
  for (const Piece& piece : copy.Range(0, copy.size())) {
    ASSIGN_OR_RETURN(const Bytes bytes, finder.Read(piece, {scratch.get(), kPieceBytes}));
    encoded += AsText(bytes);
  }
  return encoded;
}

absl::StatusOr<std::string> ReadAnyCopy(std::span<const PieceList> copies, PieceFinder finder) {
  absl::StatusOr<std::string> encoded;
  for (const PieceList& copy : copies) {
    encoded = ReadCopy(copy, finder);
    if (!absl::IsDataLoss(encoded.status())) return encoded;
  }
  return Annotate(encoded.status(), "its layout");
}

}  // namespace

ContentIndex::ContentIndex(BlobStore& blobs, const Catalog& catalog, Leases& leases,
                           int64_t cache_bytes)
    : blobs_(blobs),
      catalog_(catalog),
      leases_(leases),
      layouts_(cache_bytes / 4),
      manifests_(cache_bytes / 2),
      packs_(blobs, catalog, cache_bytes / 4) {}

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
  ASSIGN_OR_RETURN(
      std::shared_ptr<const Manifest> manifest,
      manifests_.FindOrLoad(id, [&] { return ReadManifest(project, id); }, ManifestBytes));
  return LeasedManifest{id, std::move(manifest), std::move(lease)};
}

absl::StatusOr<LeasedManifest> ContentIndex::Put(std::shared_ptr<const Manifest> manifest,
                                                 const std::string& encoded_layout) {
  const ManifestId id{RandomId()};
  auto lease = std::make_shared<const Lease>(leases_, id);
  v1::Manifest record;
  record.set_manifest_id(Number(id));
  const std::vector<PieceList>& copies = manifest->stored_layout().copies;
  for (const PieceList& copy : copies) {
    CHECK(record.add_layout_copies()->ParseFromString(copy.Encode({})));
  }
  if (copies.empty()) record.set_layout(encoded_layout);
  record.set_pieces(manifest->EncodePieces());
  RETURN_IF_ERROR(PutRecord(blobs_, ManifestName(id), RecordKind::kManifest, record, Reserve::kKeep,
                            copies.empty() ? kFirstFormatVersion : kFormatVersion));
  manifests_.Insert(id, manifest, ManifestBytes(*manifest));
  return LeasedManifest{id, std::move(manifest), std::move(lease)};
}

absl::StatusOr<std::shared_ptr<const Manifest>> ContentIndex::ReadManifest(std::string_view project,
                                                                           ManifestId id) {
  const std::string name = ManifestName(id);
  v1::Manifest record;
  const absl::Status read = GetRecord(blobs_, name, RecordKind::kManifest, &record);
  if (absl::IsNotFound(read)) return Damaged("{} is gone", name);
  RETURN_IF_ERROR(read);
  if (record.manifest_id() != Number(id)) return Damaged("{}: it holds another manifest", name);
  absl::StatusOr<Manifest> manifest = Decode(project, record);
  if (!manifest.ok()) return Annotate(manifest.status(), name);
  return std::make_shared<const Manifest>(*std::move(manifest));
}

absl::StatusOr<Manifest> ContentIndex::Decode(std::string_view project, v1::Manifest& record) {
  StoredLayout stored;
  for (const v1::PieceTable& copy : record.layout_copies()) {
    ASSIGN_OR_RETURN(stored.copies.emplace_back(), PieceList::Decode(copy));
  }
  std::string& encoded = *record.mutable_layout();
  if (!stored.copies.empty()) {
    ASSIGN_OR_RETURN(encoded, ReadAnyCopy(stored.copies, PieceFinder(packs_, project)));
  }
  stored.sha256 = Sha256(encoded);
  ASSIGN_OR_RETURN(std::shared_ptr<const Layout> layout,
                   layouts_.FindOrLoad(
                       stored.sha256, [&] { return Layout::Decode(encoded); },
                       [](const Layout& decoded) { return decoded.MemoryBytes(); }));
  ASSIGN_OR_RETURN(Manifest manifest, Manifest::Decode(std::move(layout), record.pieces()));
  manifest.SetStoredLayout(std::move(stored));
  return manifest;
}

}  // namespace shardkeep::server
