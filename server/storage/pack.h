// Packs: pieces end to end from offset 0, then a record that lists them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/codec.h"
#include "server/base/ids.h"
#include "server/storage/blob_store.h"

namespace shardkeep {
namespace v1 {
class PackIndex;
class PackRecord;
}  // namespace v1
class ElementReader;
struct PieceRead;
}  // namespace shardkeep

namespace shardkeep::server {

struct PackedPiece {
  PieceId id;
  int64_t offset_bytes = 0;
  PieceForm form;
};

// What one pack holds.
class PackIndex {
 public:
  PackIndex(std::string_view project, PackId id) : project_(project), id_(id) {}

  // From the pack itself. NOT_FOUND if there is none.
  static absl::StatusOr<PackIndex> Read(BlobStore& blobs, std::string_view project, PackId id);
  static absl::StatusOr<PackIndex> FromProto(const v1::PackIndex& record, int64_t size_bytes);
  v1::PackIndex ToProto() const;
  // What the catalog keeps about it.
  v1::PackRecord Summary() const;

  PackId id() const { return id_; }
  const std::string& project() const { return project_; }
  std::string name() const;
  // Of the whole blob.
  int64_t size_bytes() const { return size_bytes_; }
  // In the order of their bytes.
  const std::vector<PackedPiece>& pieces() const { return pieces_; }
  // Null if the pack does not hold it.
  const PackedPiece* Find(PieceId id) const;

 private:
  friend class PackWriter;
  void Add(PieceId id, const PieceForm& form);
  int64_t PiecesBytes() const;

  std::string project_;
  PackId id_;
  int64_t size_bytes_ = 0;
  std::vector<PackedPiece> pieces_;
  // The position of each piece that was first written elsewhere.
  absl::flat_hash_map<PieceId, uint32_t> moved_;
};

// Dropping a writer before Seal leaves nothing behind.
class PackWriter {
 public:
  static absl::StatusOr<PackWriter> Create(BlobStore& blobs, std::string_view project, PackId id,
                                           Reserve reserve);

  // The id of the next piece, if it is a new one.
  PieceId NextId() const { return {index_.id(), static_cast<uint32_t>(index_.pieces().size())}; }

  // Adds a piece, whose bytes the caller then appends.
  absl::Status StartPiece(PieceId id, const PieceForm& form);
  absl::Status Append(Bytes bytes);
  absl::Status AppendFrom(size_t length_bytes, BlobWriter::Fill fill);

  // OK survives power loss.
  absl::StatusOr<PackIndex> Seal() &&;

 private:
  PackWriter(std::unique_ptr<BlobWriter> blob, PackIndex index)
      : blob_(std::move(blob)), index_(std::move(index)) {}

  std::unique_ptr<BlobWriter> blob_;
  PackIndex index_;
  int64_t appended_bytes_ = 0;
};

// Both check the piece. They are DATA_LOSS if it is cut short, unreadable or fails its digest, and
// NOT_FOUND if the pack has been deleted. UNAVAILABLE says nothing about it.

// Reads a piece as it is stored. `stored` has its length.
absl::Status ReadStoredPiece(const ReadableFile& pack, int64_t offset_bytes, const PieceForm& form,
                             MutableBytes stored);
// Reads the wanted elements of a piece.
absl::Status ReadElements(const ReadableFile& pack, const PieceRead& read, ElementReader& reader,
                          MutableBytes out);

// Reads a whole piece past the page cache and unchecked, if it is uncompressed, is large enough to
// be worth that, and can be. `room` is as for ReadableFile::ReadDirect.
std::optional<Bytes> ReadPlainPieceDirect(const ReadableFile& pack, const PieceRead& read,
                                          MutableBytes room);

// Checks a piece's bytes as they are stored.
absl::Status CheckStored(const PieceForm& form, Bytes stored);

}  // namespace shardkeep::server
