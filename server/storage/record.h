// The envelope that ends every blob: a record, then its length, format version, kind and digest.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/storage/blob_store.h"

namespace google::protobuf {
class MessageLite;
}

namespace shardkeep::server {

// A record has the lowest version that can hold it, so that older releases read all that they can.
inline constexpr uint64_t kFirstFormatVersion = 1;
inline constexpr uint64_t kFormatVersion = 2;

enum class RecordKind { kPack, kManifest, kLog, kSnapshot };

std::string SealRecord(RecordKind kind, std::string body, uint64_t version = kFirstFormatVersion);

// A read that the disk refuses is DATA_LOSS. NOT_FOUND and UNAVAILABLE stay as they are.
absl::Status UnreadableAsDamage(const absl::Status& read);

// Parses the record at the end of `file`, and returns where it starts. Damage is DATA_LOSS, and a
// newer format UNIMPLEMENTED.
absl::StatusOr<int64_t> ReadRecord(const ReadableFile& file, RecordKind kind,
                                   google::protobuf::MessageLite* record);

// For blobs that are one record and nothing else. Errors name the blob.
absl::Status PutRecord(BlobStore& blobs, const std::string& name, RecordKind kind,
                       const google::protobuf::MessageLite& record, Reserve reserve,
                       uint64_t version = kFirstFormatVersion);
absl::Status GetRecord(BlobStore& blobs, const std::string& name, RecordKind kind,
                       google::protobuf::MessageLite* record);

}  // namespace shardkeep::server
