#include "server/catalog/recovery.h"

#include <algorithm>

#include "common/status.h"
#include "server/base/logging.h"
#include "server/base/threads.h"
#include "server/catalog/apply.h"
#include "server/catalog/catalog.h"
#include "server/catalog/keys.h"
#include "server/catalog/snapshots.h"
#include "server/storage/blob_names.h"
#include "server/storage/record.h"

namespace shardkeep::server {
namespace {

bool IsLost(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsDataLoss(status);
}

absl::StatusOr<v1::LogRecord> ReadLog(BlobStore& blobs, uint64_t number) {
  const std::string name = NumberedName(kLogFolder, number);
  v1::LogRecord record;
  RETURN_IF_ERROR(GetRecord(blobs, name, RecordKind::kLog, &record));
  if (record.number() != number) return Damaged("{}: it holds record {}", name, record.number());
  return record;
}

// Reads several records at once, since each costs a bucket a round trip.
class LogReader {
 public:
  LogReader(BlobStore& blobs, uint64_t last) : blobs_(blobs), last_(last) {}

  // The numbers must rise. The record is valid until the next call.
  const absl::StatusOr<v1::LogRecord>& Read(uint64_t number) {
    if (number - first_ >= held_.size()) {
      first_ = number;
      held_.assign(std::min(kAtOnce, last_ - number + 1), v1::LogRecord());
      RunOverlapped(held_.size(), [&](size_t i) {
        held_[i] = ReadLog(blobs_, first_ + i);
        return absl::OkStatus();
      }).IgnoreError();
    }
    return held_[number - first_];
  }

 private:
  static constexpr uint64_t kAtOnce = 16;

  BlobStore& blobs_;
  const uint64_t last_;
  uint64_t first_ = 0;
  std::vector<absl::StatusOr<v1::LogRecord>> held_;
};

absl::Status CheckNothingIsStored(BlobStore& blobs) {
  for (const std::string_view folder : {kPackFolder, kManifestFolder}) {
    ASSIGN_OR_RETURN(const std::vector<FileInfo> found, blobs.List(folder));
    if (found.empty()) continue;
    return Damaged("there are {} but no log; restore {}/ and {}/ from a backup", folder, kLogFolder,
                   kSnapshotFolder);
  }
  return absl::OkStatus();
}

absl::Status CheckCatalogBelongs(BlobStore& blobs, const v1::AppliedRow& applied, uint64_t last) {
  if (applied.number() > last) {
    return Damaged(
        "the catalog has seen log record {}, but the log ends at {}; restore the missing records, "
        "or run 'shardkeep-server rebuild' to go on without them",
        applied.number(), last);
  }
  const absl::StatusOr<v1::LogRecord> record = ReadLog(blobs, applied.number());
  if (!record.ok()) return IsLost(record.status()) ? absl::OkStatus() : record.status();
  if (record->nonce() == applied.nonce()) return absl::OkStatus();
  return Damaged("the catalog was made from another log; run 'shardkeep-server rebuild'");
}

absl::Status Skip(Rows& rows, uint64_t through) {
  ASSIGN_OR_RETURN(v1::AppliedRow applied, Catalog(rows).Applied());
  Log(Level::kWarning, "skipped lost log records",
      {{"first", applied.number() + 1}, {"last", through}});
  applied.set_number(through);
  applied.set_salvaged(true);
  return rows.Write({{std::string(keys::kApplied), applied.SerializeAsString()}});
}

absl::Status Replay(BlobStore& blobs, Rows& rows, const std::vector<uint64_t>& log, uint64_t last,
                    OnLogDamage on_damage) {
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows).Applied());
  if (applied.number() == 0) RETURN_IF_ERROR(EraseAllRows(rows));  // What a broken restore left.
  LogReader reader(blobs, last);
  for (uint64_t number = applied.number() + 1; number <= last; ++number) {
    const absl::StatusOr<v1::LogRecord>& record = reader.Read(number);
    if (record.ok()) {
      ASSIGN_OR_RETURN(const RowChanges changes, ChangesFor(rows, *record));
      RETURN_IF_ERROR(rows.Write(changes));
    } else if (!IsLost(record.status())) {
      return record.status();
    } else if (on_damage == OnLogDamage::kSkip) {
      const auto next = std::ranges::upper_bound(log, number);
      number = next == log.end() ? last : *next - 1;
      RETURN_IF_ERROR(Skip(rows, number));
    } else {
      return Damaged(
          "log record {} is lost ({}); restore it from a backup, or run 'shardkeep-server rebuild "
          "--salvage' to go on without it",
          number, Message(record.status()));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> ListNumbers(BlobStore& blobs, std::string_view folder) {
  ASSIGN_OR_RETURN(const std::vector<FileInfo> found, blobs.List(folder));
  std::vector<uint64_t> numbers;
  for (const FileInfo& blob : found) {
    if (const auto number = ParseNumberedName(folder, blob.name)) numbers.push_back(*number);
  }
  return numbers;
}

absl::Status Recover(BlobStore& blobs, Rows& rows, OnLogDamage on_damage) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> log, ListNumbers(blobs, kLogFolder));
  ASSIGN_OR_RETURN(std::vector<uint64_t> snapshots, ListNumbers(blobs, kSnapshotFolder));
  const uint64_t last =
      std::max(log.empty() ? 0 : log.back(), snapshots.empty() ? 0 : snapshots.back());
  if (last == 0) RETURN_IF_ERROR(CheckNothingIsStored(blobs));
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows).Applied());
  RETURN_IF_ERROR(CheckCatalogBelongs(blobs, applied, last));

  for (; !snapshots.empty() && snapshots.back() > applied.number(); snapshots.pop_back()) {
    const absl::Status restored = RestoreSnapshot(blobs, snapshots.back(), rows);
    if (restored.ok()) break;
    if (!IsLost(restored)) return restored;
    Log(Level::kWarning, "passed over a damaged snapshot", {{"error", restored}});
  }
  return Replay(blobs, rows, log, last, on_damage);
}

}  // namespace shardkeep::server
