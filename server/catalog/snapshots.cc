#include "server/catalog/snapshots.h"

#include "common/status.h"
#include "server/catalog/catalog.h"
#include "server/catalog/keys.h"
#include "server/storage/blob_names.h"
#include "server/storage/record.h"

namespace shardkeep::server {
namespace {

constexpr size_t kRowsErasedAtOnce = 65'536;
// What protobuf adds to a row in memory.
constexpr int64_t kRowOverheadBytes = 128;

// Part 0 is the first.
std::string PartName(uint64_t number, uint32_t part) {
  return fmt::format("{}.{}", NumberedName(kSnapshotFolder, number), part);
}

// The number of the snapshot that a blob is, or is a part of.
std::optional<uint64_t> SnapshotOf(const std::string& name) {
  if (name.find_first_not_of("0123456789.", kSnapshotFolder.size() + 1) != std::string::npos) {
    return std::nullopt;
  }
  return ParseNumberedName(kSnapshotFolder, name.substr(0, name.find('.')));
}

absl::Status ForEachPart(BlobStore& blobs, uint64_t number,
                         absl::FunctionRef<absl::Status(v1::Snapshot&)> visit) {
  v1::Snapshot last;
  RETURN_IF_ERROR(
      GetRecord(blobs, NumberedName(kSnapshotFolder, number), RecordKind::kSnapshot, &last));
  if (last.continues())
    return Damaged("{}: it holds only a part", NumberedName(kSnapshotFolder, number));
  for (uint32_t i = 0; i < last.earlier_parts(); ++i) {
    v1::Snapshot part;
    RETURN_IF_ERROR(GetRecord(blobs, PartName(number, i), RecordKind::kSnapshot, &part));
    if (part.nonce() != last.nonce() || part.earlier_parts() != i) {
      return Damaged("{}: it holds a part of another snapshot", PartName(number, i));
    }
    RETURN_IF_ERROR(visit(part));
  }
  return visit(last);
}

}  // namespace

absl::StatusOr<uint64_t> WriteSnapshot(BlobStore& blobs, const Rows& rows, int64_t part_bytes) {
  v1::AppliedRow applied;  // Its row comes before all others.
  v1::Snapshot part;
  int64_t bytes = 0;
  const auto add = [&](std::string_view key, std::string_view value) {
    if (key == keys::kApplied) RETURN_IF_ERROR(ParseRow(value, &applied));
    if (bytes >= part_bytes) {
      if (part.nonce() == 0) part.set_nonce(RandomId());
      part.set_continues(true);
      RETURN_IF_ERROR(PutRecord(blobs, PartName(applied.number(), part.earlier_parts()),
                                RecordKind::kSnapshot, part, Reserve::kKeep, kFormatVersion));
      part.set_earlier_parts(part.earlier_parts() + 1);
      part.mutable_rows()->DeleteSubrange(0, part.rows_size());
      bytes = 0;
    }
    v1::Snapshot::Row& row = *part.add_rows();
    row.mutable_key()->assign(key);
    row.mutable_value()->assign(value);
    bytes += std::ssize(key) + std::ssize(value) + kRowOverheadBytes;
    return absl::OkStatus();
  };
  absl::Status added;
  RETURN_IF_ERROR(rows.Scan("", "", [&](std::string_view key, std::string_view value) {
    return (added = add(key, value)).ok();
  }));
  RETURN_IF_ERROR(added);
  part.set_continues(false);
  const bool is_first_format = part.earlier_parts() == 0 && applied.format_2_rows() == 0;
  RETURN_IF_ERROR(PutRecord(blobs, NumberedName(kSnapshotFolder, applied.number()),
                            RecordKind::kSnapshot, part, Reserve::kKeep,
                            is_first_format ? kFirstFormatVersion : kFormatVersion));
  return applied.number();
}

absl::Status CheckSnapshot(BlobStore& blobs, uint64_t number) {
  return ForEachPart(blobs, number, [](v1::Snapshot&) { return absl::OkStatus(); });
}

absl::Status EraseAllRows(Rows& rows) {
  RowChanges changes;
  absl::Status written;
  RETURN_IF_ERROR(rows.Scan("", "", [&](std::string_view key, std::string_view) {
    changes.emplace(key, std::nullopt);
    if (changes.size() == kRowsErasedAtOnce) written = rows.Write(std::exchange(changes, {}));
    return written.ok();
  }));
  return written.ok() && !changes.empty() ? rows.Write(changes) : written;
}

absl::Status RestoreSnapshot(BlobStore& blobs, uint64_t number, Rows& rows) {
  RETURN_IF_ERROR(CheckSnapshot(blobs, number));
  RETURN_IF_ERROR(EraseAllRows(rows));
  RowChanges applied;
  RETURN_IF_ERROR(ForEachPart(blobs, number, [&](v1::Snapshot& part) {
    RowChanges changes;
    for (v1::Snapshot::Row& row : *part.mutable_rows()) {
      (row.key() == keys::kApplied ? applied : changes)[row.key()] =
          std::move(*row.mutable_value());
    }
    return rows.Write(changes);
  }));
  return rows.Write(applied);
}

absl::Status DeleteSnapshotsBefore(BlobStore& blobs, uint64_t number) {
  // A snapshot's own name sorts before its parts', so none is ever seen with a part missing.
  ASSIGN_OR_RETURN(const std::vector<FileInfo> found, blobs.List(kSnapshotFolder));
  for (const FileInfo& blob : found) {
    if (SnapshotOf(blob.name).value_or(number) < number) RETURN_IF_ERROR(blobs.Delete(blob.name));
  }
  return absl::OkStatus();
}

absl::Status DeleteUnfinishedSnapshots(BlobStore& blobs, uint64_t through) {
  ASSIGN_OR_RETURN(const std::vector<FileInfo> found, blobs.List(kSnapshotFolder));
  std::optional<uint64_t> finished;
  for (const FileInfo& blob : found) {
    const std::optional<uint64_t> number = SnapshotOf(blob.name);
    if (ParseNumberedName(kSnapshotFolder, blob.name)) finished = number;
    if (number && number != finished && *number <= through)
      RETURN_IF_ERROR(blobs.Delete(blob.name));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::server
