#include "server/storage/pack.h"

#include <set>

#include "common/limits.h"
#include "common/status.h"
#include "server/storage/blob_names.h"
#include "server/storage/record.h"
#include "shardkeep/v1/storage.pb.h"
#include "transport/piece_read.h"

namespace shardkeep::server {
namespace {

class Uncached final : public ReadableFile {
 public:
  explicit Uncached(const ReadableFile& file) : file_(file) {}

  int64_t size_bytes() const override { return file_.size_bytes(); }
  absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const override {
    return file_.ReadOnce(offset_bytes, out);
  }

 private:
  const ReadableFile& file_;
};

// Runs `read`, and if that finds damage, runs it again past any cache, which may be all that is
// bad.
absl::Status ConfirmingDamage(const ReadableFile& pack,
                              absl::FunctionRef<absl::Status(const ReadableFile&)> read) {
  if (absl::Status first = read(pack); !absl::IsDataLoss(first)) return first;
  pack.DropCache();
  return read(Uncached(pack));
}

}  // namespace

absl::StatusOr<PackIndex> PackIndex::Read(BlobStore& blobs, std::string_view project, PackId id) {
  const std::string name = PackName(project, id);
  ASSIGN_OR_RETURN(const std::unique_ptr<ReadableFile> file, blobs.Open(name));
  google::protobuf::Arena arena;
  auto& record = *google::protobuf::Arena::CreateMessage<v1::PackIndex>(&arena);
  const absl::StatusOr<int64_t> start_bytes = ReadRecord(*file, RecordKind::kPack, &record);
  if (!start_bytes.ok()) return Annotate(start_bytes.status(), name);
  ASSIGN_OR_RETURN(PackIndex index, FromProto(record, file->size_bytes()));
  if (index.name() != name || index.PiecesBytes() != *start_bytes) {
    return Damaged("{}: its index describes another pack", name);
  }
  return index;
}

absl::StatusOr<PackIndex> PackIndex::FromProto(const v1::PackIndex& record, int64_t size_bytes) {
  const absl::StatusOr<PackId> id = PackId::Decode(record.pack_id());
  if (!id.ok()) return Damaged("a pack's index has no id");
  PackIndex index(record.project(), *id);
  index.size_bytes_ = size_bytes;
  index.pieces_.reserve(record.pieces_size());
  for (const v1::PackedPiece& piece : record.pieces()) {
    const bool moved = !piece.origin_pack_id().empty();
    const absl::StatusOr<PackId> origin = moved ? PackId::Decode(piece.origin_pack_id()) : id;
    const absl::StatusOr<PieceForm> form =
        MakeForm(piece.length_bytes(), piece.digest(), piece.codec(), piece.decoded_bytes());
    if (absl::IsUnimplemented(form.status())) return form.status();
    if (!origin.ok() || !form.ok()) return Damaged("{}: its index is malformed", index.name());
    const uint32_t slot = moved ? piece.origin_slot() : index.pieces_.size();
    index.Add({*origin, slot}, *form);
  }
  return index;
}

v1::PackIndex PackIndex::ToProto() const {
  v1::PackIndex record;
  record.set_pack_id(id_.Encode());
  record.set_project(project_);
  for (const PackedPiece& piece : pieces_) {
    v1::PackedPiece& out = *record.add_pieces();
    out.set_length_bytes(piece.form.length_bytes);
    out.mutable_digest()->assign(piece.form.digest.encoded());
    out.set_codec(static_cast<v1::Codec>(piece.form.codec));
    if (piece.form.codec != Codec::kNone) out.set_decoded_bytes(piece.form.decoded_bytes);
    if (piece.id.origin == id_) continue;
    out.set_origin_pack_id(piece.id.origin.Encode());
    out.set_origin_slot(piece.id.slot);
  }
  return record;
}

v1::PackRecord PackIndex::Summary() const {
  v1::PackRecord record;
  record.set_pack_id(id_.Encode());
  record.set_project(project_);
  record.set_size_bytes(size_bytes_);
  record.set_pieces(pieces_.size());
  std::set<PackId> origins;
  for (const auto& [id, position] : moved_) origins.insert(id.origin);
  for (const PackId origin : origins) record.add_origin_pack_ids(origin.Encode());
  return record;
}

std::string PackIndex::name() const { return PackName(project_, id_); }

const PackedPiece* PackIndex::Find(PieceId id) const {
  if (id.origin == id_) return id.slot < pieces_.size() ? &pieces_[id.slot] : nullptr;
  const auto found = moved_.find(id);
  return found == moved_.end() ? nullptr : &pieces_[found->second];
}

void PackIndex::Add(PieceId id, const PieceForm& form) {
  if (id.origin != id_) moved_[id] = pieces_.size();
  pieces_.push_back({id, PiecesBytes(), form});
}

int64_t PackIndex::PiecesBytes() const {
  return pieces_.empty() ? 0 : pieces_.back().offset_bytes + pieces_.back().form.length_bytes;
}

absl::StatusOr<PackWriter> PackWriter::Create(BlobStore& blobs, std::string_view project, PackId id,
                                              Reserve reserve) {
  PackIndex index(project, id);
  ASSIGN_OR_RETURN(std::unique_ptr<BlobWriter> blob, blobs.Create(index.name(), reserve));
  return PackWriter(std::move(blob), std::move(index));
}

absl::Status PackWriter::StartPiece(PieceId id, const PieceForm& form) {
  CHECK(appended_bytes_ == index_.PiecesBytes());
  RETURN_IF_ERROR(
      CheckLimit("bytes in a pack", appended_bytes_ + form.length_bytes, kMaxPackBytes));
  RETURN_IF_ERROR(CheckLimit("pieces in a pack", index_.pieces().size() + 1, kMaxPackPieces));
  index_.Add(id, form);
  return absl::OkStatus();
}

absl::Status PackWriter::Append(Bytes bytes) {
  appended_bytes_ += std::ssize(bytes);
  return blob_->Append(bytes);
}

absl::Status PackWriter::AppendFrom(size_t length_bytes, BlobWriter::Fill fill) {
  appended_bytes_ += static_cast<int64_t>(length_bytes);
  return blob_->AppendFrom(length_bytes, fill);
}

absl::StatusOr<PackIndex> PackWriter::Seal() && {
  CHECK(appended_bytes_ == index_.PiecesBytes());
  const std::string record = SealRecord(RecordKind::kPack, index_.ToProto().SerializeAsString());
  RETURN_IF_ERROR(Append(AsBytes(record)));
  RETURN_IF_ERROR(blob_->Commit());
  index_.size_bytes_ = appended_bytes_;
  return std::move(index_);
}

absl::Status ReadStoredPiece(const ReadableFile& pack, int64_t offset_bytes, const PieceForm& form,
                             MutableBytes stored) {
  return ConfirmingDamage(pack, [&](const ReadableFile& file) {
    RETURN_IF_ERROR(UnreadableAsDamage(file.ReadAt(offset_bytes, stored)));
    return CheckStored(form, stored);
  });
}

std::optional<Bytes> ReadPlainPieceDirect(const ReadableFile& pack, const PieceRead& read,
                                          MutableBytes room) {
  if (read.form.codec != Codec::kNone || read.form.length_bytes < 64 * kKiB) return std::nullopt;
  return pack.ReadDirect(read.offset_bytes, read.form.length_bytes, room);
}

absl::Status CheckStored(const PieceForm& form, Bytes stored) {
  if (form.codec == Codec::kNone) {
    return Digest::Of(stored) == form.digest ? absl::OkStatus()
                                             : Damaged("a piece fails its checksum");
  }
  const std::shared_ptr<std::byte[]> elements = TakeFrameBuffer();
  return DecodePiece(form, stored, {elements.get(), form.decoded_bytes});
}

absl::Status ReadElements(const ReadableFile& pack, const PieceRead& read, ElementReader& reader,
                          MutableBytes out) {
  return ConfirmingDamage(pack, [&](const ReadableFile& file) {
    return reader.Read(read, out, [&](int64_t offset_bytes, MutableBytes stored) {
      return UnreadableAsDamage(file.ReadAt(offset_bytes, stored));
    });
  });
}

}  // namespace shardkeep::server
