// Makes the pieces that one stream sends as deltas whole again.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/storage/blob_store.h"
#include "transport/piece_read.h"

namespace shardkeep::server {

// Use it from one thread at a time.
class PieceRebuilder {
 public:
  // Valid until the next call.
  struct Piece {
    PieceForm form;
    Bytes stored;
  };

  PieceRebuilder(BlobStore& blobs, std::string project)
      : blobs_(blobs), project_(std::move(project)) {}

  // The piece of which `form` describes the elements, ready to be stored. Nothing if the base and
  // the delta do not give those elements, whichever of them is at fault.
  std::optional<Piece> Rebuild(const PieceForm& form, const PieceRead& base, Bytes encoded_delta,
                               bool compress);

 private:
  absl::StatusOr<MutableBytes> ReadBase(const PieceRead& base);

  BlobStore& blobs_;
  const std::string project_;
  std::string pack_id_;
  std::shared_ptr<const ReadableFile> pack_;
  const std::shared_ptr<std::byte[]> elements_ = TakeFrameBuffer();
  std::shared_ptr<std::byte[]> compressed_;
};

}  // namespace shardkeep::server
