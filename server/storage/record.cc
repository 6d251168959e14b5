#include "server/storage/record.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/message_lite.h>

#include <array>
#include <limits>

#include "common/digest.h"
#include "common/status.h"

namespace shardkeep::server {
namespace {

// The length, the version and the magic take 8 bytes each.
constexpr int64_t kTrailerBytes = 24 + Digest::kEncodedBytes;
constexpr int64_t kMaxRecordBytes = std::numeric_limits<int32_t>::max();  // Protobuf's own limit.

std::string_view Magic(RecordKind kind) {
  constexpr std::array kMagics = {"SKEEPACK", "SKEEPMAN", "SKEEPLOG", "SKEEPSNP"};
  return kMagics.at(static_cast<size_t>(kind));
}

// All of the trailer but its digest.
std::string Describe(RecordKind kind, size_t length, uint64_t version) {
  return BigEndian(length) + BigEndian(version) + std::string(Magic(kind));
}

// Hashes and writes a record as it is encoded, so that a large one is never in memory twice.
class RecordSink final : public google::protobuf::io::CopyingOutputStream {
 public:
  explicit RecordSink(BlobWriter& writer) : writer_(writer) {}

  bool Write(const void* data, int length) override {
    const Bytes bytes(static_cast<const std::byte*>(data), length);
    hasher_.Add(bytes);
    if (status_.ok()) status_ = writer_.Append(bytes);
    return status_.ok();
  }

  absl::Status End(const std::string& description) {
    if (!Write(description.data(), static_cast<int>(description.size()))) return status_;
    return writer_.Append(AsBytes(hasher_.Finish().encoded()));
  }

 private:
  BlobWriter& writer_;
  Hasher hasher_;
  absl::Status status_;
};

}  // namespace

std::string SealRecord(RecordKind kind, std::string body, uint64_t version) {
  body += Describe(kind, body.size(), version);
  body += Digest::Of(AsBytes(body)).encoded();
  return body;
}

absl::Status UnreadableAsDamage(const absl::Status& read) {
  if (read.ok() || absl::IsUnavailable(read) || absl::IsNotFound(read)) return read;
  return Damaged("{}", Message(read));
}

absl::StatusOr<int64_t> ReadRecord(const ReadableFile& file, RecordKind kind,
                                   google::protobuf::MessageLite* record) {
  const int64_t room_bytes = file.size_bytes() - kTrailerBytes;
  if (room_bytes < 0) return Damaged("it is cut short");
  std::string trailer(kTrailerBytes, '\0');
  RETURN_IF_ERROR(UnreadableAsDamage(file.ReadOnce(room_bytes, AsMutableBytes(trailer))));
  const uint64_t length = FromBigEndian(trailer.substr(0, 8));
  if (trailer.substr(16, 8) != Magic(kind) ||
      length > static_cast<uint64_t>(std::min(room_bytes, kMaxRecordBytes))) {
    return Damaged("its end is damaged or cut off");
  }

  const int64_t start_bytes = room_bytes - static_cast<int64_t>(length);
  std::string covered(length + 24, '\0');
  RETURN_IF_ERROR(UnreadableAsDamage(file.ReadOnce(start_bytes, AsMutableBytes(covered))));
  if (Digest::Of(AsBytes(covered)).encoded() != trailer.substr(24)) {
    return Damaged("it fails its checksum");
  }
  if (const uint64_t version = FromBigEndian(trailer.substr(8, 8));
      version < kFirstFormatVersion || version > kFormatVersion) {
    return Error(absl::StatusCode::kUnimplemented,
                 "it has format version {}, and this release reads up to {}; upgrade Shardkeep",
                 version, kFormatVersion);
  }
  if (!record->ParseFromArray(covered.data(), static_cast<int>(length))) {
    return Damaged("its record is malformed");
  }
  return start_bytes;
}

absl::Status PutRecord(BlobStore& blobs, const std::string& name, RecordKind kind,
                       const google::protobuf::MessageLite& record, Reserve reserve,
                       uint64_t version) {
  const size_t length = record.ByteSizeLong();
  if (length > kMaxRecordBytes) {
    return Error({Reason::kLimitExceeded}, "{} would be larger than 2 GiB", name);
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<BlobWriter> writer, blobs.Create(name, reserve));
  RecordSink sink(*writer);
  {
    google::protobuf::io::CopyingOutputStreamAdaptor stream(&sink);
    record.SerializeToZeroCopyStream(&stream);  // It fails only if the sink does.
  }
  RETURN_IF_ERROR(sink.End(Describe(kind, length, version)));
  return writer->Commit();
}

absl::Status GetRecord(BlobStore& blobs, const std::string& name, RecordKind kind,
                       google::protobuf::MessageLite* record) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ReadableFile> file, blobs.Open(name));
  return Annotate(ReadRecord(*file, kind, record).status(), name);
}

}  // namespace shardkeep::server
