#include "server/storage/checked_pieces.h"

#include "common/status.h"
#include "server/storage/pack.h"

namespace shardkeep::server {

absl::StatusOr<std::shared_ptr<const CheckedPiece>> CheckedPieces::Get(const std::string& pack_name,
                                                                       const ReadableFile& pack,
                                                                       const PieceRead& read) {
  const PieceForm& form = read.form;
  // All of it comes from the client, so a read that differs in any of it is of another piece.
  const std::string key =
      fmt::format("{} {} {} {} {} {}", pack_name, read.offset_bytes, form.length_bytes,
                  form.decoded_bytes, static_cast<int>(form.codec), form.digest.encoded());
  const auto load = [&]() -> absl::StatusOr<std::shared_ptr<const CheckedPiece>> {
    auto elements = std::make_unique_for_overwrite<std::byte[]>(form.decoded_bytes);
    ElementReader reader;
    RETURN_IF_ERROR(ReadElements(pack, {.offset_bytes = read.offset_bytes, .form = form}, reader,
                                 {elements.get(), form.decoded_bytes}));
    return std::make_shared<const CheckedPiece>(
        CheckedPiece{std::move(elements), reader.word_bytes()});
  };
  return pieces_.FindOrLoad(key, load, [&](const CheckedPiece&) { return form.decoded_bytes; });
}

}  // namespace shardkeep::server
