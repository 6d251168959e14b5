#include "server/save/piece_rebuilder.h"

#include "common/delta.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/storage/blob_names.h"
#include "server/storage/pack.h"

namespace shardkeep::server {

absl::StatusOr<MutableBytes> PieceRebuilder::ReadBase(const PieceRead& base) {
  if (!pack_ || base.pack_id != pack_id_) {
    ASSIGN_OR_RETURN(const PackId id, PackId::Decode(base.pack_id));
    ASSIGN_OR_RETURN(pack_, blobs_.OpenKnown(PackName(project_, id)));
    pack_id_ = base.pack_id;
  }
  // It need not be checked, because what is made of it will be.
  const MutableBytes room(elements_.get(), kMaxFrameBytes);
  if (const std::optional<Bytes> direct = ReadPlainPieceDirect(*pack_, base, room)) {
    return room.subspan(direct->data() - room.data(), direct->size());
  }
  ElementReader reader;
  RETURN_IF_ERROR(ReadElements(*pack_, base, reader, room.first(base.wanted_bytes)));
  return room.first(base.wanted_bytes);
}

std::optional<PieceRebuilder::Piece> PieceRebuilder::Rebuild(const PieceForm& form,
                                                             const PieceRead& base,
                                                             Bytes encoded_delta, bool compress) {
  const std::optional<Delta> delta = Delta::Decode(encoded_delta, form.decoded_bytes);
  if (!delta || base.region || base.wanted_bytes != form.decoded_bytes) return std::nullopt;
  const absl::StatusOr<MutableBytes> elements = ReadBase(base);
  if (!elements.ok()) return std::nullopt;
  delta->ApplyTo(*elements);
  if (Digest::Of(*elements) != form.digest) return std::nullopt;
  if (!compress) return Piece{form, *elements};

  if (!compressed_) compressed_ = TakeFrameBuffer();
  const Bytes encoded = Compress(delta->word_bytes(), *elements, {compressed_.get(), kPieceBytes});
  if (encoded.empty()) return Piece{form, *elements};
  return Piece{form.CompressedTo(encoded), encoded};
}

}  // namespace shardkeep::server
