// Turns one stream's reads into bytes to send, each by the cheapest way that keeps it under a
// digest.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/base/ids.h"
#include "server/load/reply_payload.h"
#include "server/storage/blob_store.h"
#include "server/storage/checked_pieces.h"
#include "server/storage/read_history.h"
#include "transport/piece_read.h"

namespace shardkeep::server {

// Checked, decoded and row-major.
struct Elements {
  Bytes bytes;
  std::shared_ptr<const void> owner;
};

// Use it from one thread at a time.
class PieceSource {
 public:
  // What the client and the transport can take.
  struct Terms {
    bool compressed = false;
    // Whole pieces that the server has not checked. The client has the saver's digests for those.
    bool unchecked = false;
    bool files = false;
  };

  PieceSource(BlobStore& blobs, ReadHistory& history, CheckedPieces& checked, std::string project)
      : blobs_(blobs), history_(history), checked_(checked), project_(std::move(project)) {}

  const std::string& project() const { return project_; }

  // Later reads will want these bytes, in this order.
  void Expect(PackId pack, int64_t offset_bytes, int64_t length_bytes);

  // Adds the wanted elements to `payload`, and describes what it added. What was saved compressed
  // travels compressed. NOT_FOUND if the pack is gone, and DATA_LOSS if the piece is damaged.
  absl::StatusOr<PieceForm> Produce(PackId pack, const PieceRead& read, const Terms& terms,
                                    ReplyPayload& payload);
  // The wanted elements, for the server itself to look at. Fails likewise.
  absl::StatusOr<Elements> ElementsOf(const PieceRead& read);

 private:
  struct OpenPack {
    PackId id;
    std::string name;
    std::shared_ptr<const ReadableFile> file = {};
  };

  absl::StatusOr<const OpenPack*> Open(PackId id, int64_t offset_bytes);
  absl::Status AddAsStored(const OpenPack& pack, const PieceRead& read, const Terms& terms,
                           ReplyPayload& payload);
  // Returns what the piece was compressed with, or 0.
  absl::StatusOr<int> Extract(const OpenPack& pack, const PieceRead& read, MutableBytes out);

  BlobStore& blobs_;
  ReadHistory& history_;
  CheckedPieces& checked_;
  const std::string project_;
  const std::unique_ptr<Prefetcher> prefetcher_ = blobs_.NewPrefetcher();
  std::map<PackId, OpenPack> packs_;
  ElementReader reader_;
};

}  // namespace shardkeep::server
