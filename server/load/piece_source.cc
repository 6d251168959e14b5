#include "server/load/piece_source.h"

#include "common/limits.h"
#include "common/status.h"
#include "common/strided.h"
#include "server/storage/blob_names.h"
#include "server/storage/pack.h"

namespace shardkeep::server {
namespace {

constexpr size_t kMaxOpenPacks = 16;
// A smaller piece is checked again sooner than it is found among those that have been.
constexpr uint32_t kLeastSharedBytes = 32 * kKiB;

}  // namespace

void PieceSource::Expect(PackId pack, int64_t offset_bytes, int64_t length_bytes) {
  if (prefetcher_) prefetcher_->Expect(PackName(project_, pack), offset_bytes, length_bytes);
}

absl::StatusOr<const PieceSource::OpenPack*> PieceSource::Open(PackId id, int64_t offset_bytes) {
  if (!packs_.contains(id)) {
    if (packs_.size() == kMaxOpenPacks) packs_.clear();
    packs_[id] = {id, PackName(project_, id)};
  }
  OpenPack& pack = packs_.at(id);
  if (prefetcher_) prefetcher_->Reach(pack.name, offset_bytes);
  if (!pack.file) {
    ASSIGN_OR_RETURN(pack.file, blobs_.OpenKnown(pack.name));
  }
  return &pack;
}

absl::StatusOr<PieceForm> PieceSource::Produce(PackId id, const PieceRead& read, const Terms& terms,
                                               ReplyPayload& payload) {
  ASSIGN_OR_RETURN(const OpenPack* pack, Open(id, read.offset_bytes));
  const bool compress = terms.compressed && read.form.codec != Codec::kNone;
  if (!read.region && (compress || read.form.codec == Codec::kNone)) {
    RETURN_IF_ERROR(AddAsStored(*pack, read, terms, payload));
    return read.form;
  }
  const MutableBytes out = payload.Room(read.wanted_bytes);
  ASSIGN_OR_RETURN(const int word_bytes, Extract(*pack, read, out));
  PieceForm form{static_cast<uint32_t>(out.size()),
                 read.region ? Digest::Of(out) : read.form.digest};
  const std::shared_ptr<std::byte[]> room = compress ? TakeFrameBuffer() : nullptr;
  const Bytes encoded = compress ? Compress(word_bytes, out, {room.get(), kPieceBytes}) : Bytes();
  if (!encoded.empty()) {
    CopyBytes(encoded, out.data());
    form = form.CompressedTo(encoded);
  }
  payload.AddFromRoom(form.length_bytes);
  return form;
}

absl::StatusOr<Elements> PieceSource::ElementsOf(const PieceRead& read) {
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(read.pack_id));
  ASSIGN_OR_RETURN(const OpenPack* pack, Open(id, read.offset_bytes));
  ASSIGN_OR_RETURN(const std::shared_ptr<const CheckedPiece> whole,
                   checked_.Get(pack->name, *pack->file, read, /*is_read_once=*/true));
  if (!read.region) return Elements{whole->elements, whole};
  const Strides strides(read.piece_sizes, read.element_bytes);
  if (const std::optional<int64_t> offset_bytes = strides.DenseOffset(*read.region)) {
    return Elements{whole->elements.subspan(*offset_bytes, read.wanted_bytes), whole};
  }
  const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
  strides.Gather(whole->elements.data(), *read.region, buffer.get());
  return Elements{{buffer.get(), static_cast<size_t>(read.wanted_bytes)}, buffer};
}

absl::StatusOr<int> PieceSource::Extract(const OpenPack& pack, const PieceRead& read,
                                         MutableBytes out) {
  if (!read.region || read.form.decoded_bytes < kLeastSharedBytes) {
    RETURN_IF_ERROR(ReadElements(*pack.file, read, reader_, out));
    return reader_.word_bytes();
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<const CheckedPiece> whole,
                   checked_.Get(pack.name, *pack.file, read, /*is_read_once=*/false));
  Strides(read.piece_sizes, read.element_bytes)
      .Gather(whole->elements.data(), *read.region, out.data());
  return whole->word_bytes;
}

// Where a quick way fails, the last one finds out why.
absl::Status PieceSource::AddAsStored(const OpenPack& pack, const PieceRead& read,
                                      const Terms& terms, ReplyPayload& payload) {
  const uint32_t length_bytes = read.form.length_bytes;
  if (history_.NoteRead(pack.id, read.offset_bytes, length_bytes)) {
    static_assert(kPieceBytes + 2 * kPageAlignment <= kMaxFrameBytes);
    const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
    const std::optional<Bytes> stored =
        pack.file->ReadDirect(read.offset_bytes, length_bytes, {buffer.get(), kMaxFrameBytes});
    if (stored && (terms.unchecked || CheckStored(read.form, *stored).ok())) {
      payload.Add(*stored, buffer);
      return absl::OkStatus();
    }
  }
  if (terms.unchecked && terms.files &&
      payload.AddFromFile(pack.file, read.offset_bytes, length_bytes)) {
    return absl::OkStatus();
  }
  const MutableBytes room = payload.Room(length_bytes);
  const absl::Status quick =
      terms.unchecked ? pack.file->ReadAt(read.offset_bytes, room) : absl::UnknownError("");
  if (absl::IsUnavailable(quick)) return quick;  // The bucket has been given its time already.
  if (!quick.ok()) RETURN_IF_ERROR(ReadStoredPiece(*pack.file, read.offset_bytes, read.form, room));
  payload.AddFromRoom(length_bytes);
  return absl::OkStatus();
}

}  // namespace shardkeep::server
