#include "server/storage/checked_pieces.h"

#include "common/status.h"
#include "server/storage/pack.h"

namespace shardkeep::server {

absl::StatusOr<std::shared_ptr<const CheckedPiece>> CheckedPieces::Get(const std::string& pack_name,
                                                                       const ReadableFile& pack,
                                                                       const PieceRead& read,
                                                                       bool is_read_once) {
  const PieceForm& form = read.form;
  // All of it comes from the client, so a read that differs in any of it is of another piece.
  const std::string key =
      fmt::format("{} {} {} {} {} {}", pack_name, read.offset_bytes, form.length_bytes,
                  form.decoded_bytes, static_cast<int>(form.codec), form.digest.encoded());
  const auto load = [&]() -> absl::StatusOr<std::shared_ptr<const CheckedPiece>> {
    constexpr std::align_val_t kAligned{kPageAlignment};
    const size_t room_bytes = form.decoded_bytes + 2 * kPageAlignment;
    const std::shared_ptr<void> memory(::operator new(room_bytes, kAligned),
                                       [](void* it) { ::operator delete(it, kAligned); });
    const MutableBytes room(static_cast<std::byte*>(memory.get()), room_bytes);
    const std::optional<Bytes> direct =
        is_read_once ? ReadPlainPieceDirect(pack, read, room) : std::nullopt;
    if (direct && CheckStored(form, *direct).ok()) {
      return std::make_shared<const CheckedPiece>(CheckedPiece{*direct, memory});
    }
    const MutableBytes elements = room.first(form.decoded_bytes);
    ElementReader reader;
    RETURN_IF_ERROR(
        ReadElements(pack, {.offset_bytes = read.offset_bytes, .form = form}, reader, elements));
    return std::make_shared<const CheckedPiece>(
        CheckedPiece{elements, memory, reader.word_bytes()});
  };
  return pieces_.FindOrLoad(key, load, [&](const CheckedPiece&) { return form.decoded_bytes; });
}

}  // namespace shardkeep::server
