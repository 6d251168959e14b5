#include "server/catalog/ledger.h"

#include "absl/cleanup/cleanup.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/base/logging.h"
#include "server/catalog/apply.h"
#include "server/catalog/keys.h"
#include "server/catalog/snapshots.h"
#include "server/storage/blob_names.h"
#include "server/storage/record.h"

namespace shardkeep::server {
namespace {

// Far longer than any client goes on retrying one call.
constexpr absl::Duration kOutcomeLife = absl::Hours(24);
// A flush that ran out of space would block the deletions that make some.
constexpr int64_t kRoomToFlushBytes = 32 * kMiB;
constexpr int kTakeOverAttempts = 50;

absl::Status NewEpoch(v1::LogRecord& record) {
  record.set_new_epoch(true);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> Ledger::Start(OnLogDamage on_damage) {
  const MutexLock upkeep_lock(upkeep_mu_);
  RETURN_IF_ERROR(TakeOver(on_damage));
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows_).Applied());
  ASSIGN_OR_RETURN(const std::vector<uint64_t> snapshots, ListNumbers(blobs_, kSnapshotFolder));
  snapshotted_ = snapshots.empty() ? 0 : snapshots.back();
  if (applied.salvaged() && on_damage == OnLogDamage::kSkip) RETURN_IF_ERROR(TakeSnapshot());
  return applied.number() == 1;
}

// The server that we replace may still be appending.
absl::Status Ledger::TakeOver(OnLogDamage on_damage) {
  const MutexLock lock(mu_);
  for (int attempt = 0; attempt < kTakeOverAttempts; ++attempt) {
    RETURN_IF_ERROR(Recover(blobs_, rows_, on_damage));
    const absl::Status put = PutEpoch();
    if (absl::IsAlreadyExists(put)) continue;
    RETURN_IF_ERROR(put);
    // If we were slow, the number may have been free only because it had been used and trimmed.
    ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows_).Applied());
    ASSIGN_OR_RETURN(const std::vector<uint64_t> snapshots, ListNumbers(blobs_, kSnapshotFolder));
    if (snapshots.empty() || snapshots.back() < applied.number()) return absl::OkStatus();
  }
  return absl::AbortedError("another server keeps writing to this store; stop it first");
}

void Ledger::Observe(std::function<void(const RowChanges&)> observer) {
  const MutexLock lock(mu_);
  observer_ = std::move(observer);
}

absl::Status Ledger::Append(Reserve reserve,
                            absl::FunctionRef<absl::Status(v1::LogRecord&)> decide) {
  ++appending_;
  const absl::Cleanup done = [&] { --appending_; };
  const MutexLock lock(mu_);
  RETURN_IF_ERROR(Health());
  const auto unless_replaced = [&](const absl::Status& put) {
    return absl::IsAlreadyExists(put) ? Replaced() : put;
  };
  if (!in_doubt_.empty()) RETURN_IF_ERROR(unless_replaced(PutEpoch()));
  ASSIGN_OR_RETURN(v1::LogRecord record, NextRecord());
  RETURN_IF_ERROR(decide(record));
  if (record.change_case() == v1::LogRecord::CHANGE_NOT_SET) return absl::OkStatus();
  return unless_replaced(Put(record, reserve));
}

absl::Status Ledger::TrySettle() {
  if (!has_doubts_ || appending_ == 0) return Settle();
  return Error(absl::StatusCode::kUnavailable,
               "{} has yet to show whether it took an earlier change", blobs_.waits().what());
}

absl::Status Ledger::CatchUp() {
  return Append(Reserve::kMayUse, [](v1::LogRecord&) { return absl::OkStatus(); });
}

absl::StatusOr<v1::LogRecord> Ledger::NextRecord() {
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows_).Applied());
  v1::LogRecord record;
  record.set_number(applied.number() + 1);
  record.set_time_us(absl::ToUnixMicros(clock_.Wall()));
  record.set_nonce(RandomId());
  return record;
}

absl::Status Ledger::PutEpoch() {
  ASSIGN_OR_RETURN(v1::LogRecord record, NextRecord());
  record.set_new_epoch(true);
  return Put(record, Reserve::kMayUse);
}

absl::Status Ledger::Put(const v1::LogRecord& record, Reserve reserve) {
  // First, so that a record that cannot be applied is never logged.
  ASSIGN_OR_RETURN(RowChanges changes, ChangesFor(rows_, record));
  const std::string name = NumberedName(kLogFolder, record.number());
  ASSIGN_OR_RETURN(const uint64_t version, FormatVersionFor(record, changes));
  const absl::Status logged = PutRecord(blobs_, name, RecordKind::kLog, record, reserve, version);
  if (GetErrorInfo(logged).reason == Reason::kObjectStore) {
    in_doubt_.insert(record.nonce());
    has_doubts_ = true;
  }
  if (absl::IsAlreadyExists(logged) && !in_doubt_.empty()) {
    v1::LogRecord landed;
    const absl::Status read = GetRecord(blobs_, name, RecordKind::kLog, &landed);
    if (absl::IsUnavailable(read)) return read;
    if (!read.ok() || !in_doubt_.contains(landed.nonce())) return logged;
    ASSIGN_OR_RETURN(changes, ChangesFor(rows_, landed));
  } else {
    RETURN_IF_ERROR(logged);
  }
  const absl::Status written = rows_.Write(changes);
  if (written.ok() && observer_) observer_(changes);
  in_doubt_.clear();
  has_doubts_ = false;
  return written.ok() ? written : Stop(Message(written));
}

absl::Status Ledger::CheckNotReplaced() {
  ASSIGN_OR_RETURN(const v1::AppliedRow before, Catalog(rows_).Applied());
  const absl::Status next = blobs_.Open(NumberedName(kLogFolder, before.number() + 1)).status();
  if (!next.ok()) return absl::IsNotFound(next) ? absl::OkStatus() : next;
  const MutexLock lock(mu_);
  RETURN_IF_ERROR(Health());
  ASSIGN_OR_RETURN(const v1::AppliedRow now, Catalog(rows_).Applied());
  return now.number() == before.number() && in_doubt_.empty() ? Replaced() : absl::OkStatus();
}

absl::Status Ledger::Replaced() {
  const MutexLock lock(fault_mu_);
  // Clients retry this, and the address may lead them to the successor.
  fault_ = absl::UnavailableError("another server has taken the store over");
  replaced_ = true;
  Log(Level::kError, "stopped writing", {{"error", fault_}});
  return fault_;
}

absl::Status Ledger::Stop(std::string_view why) {
  const MutexLock lock(fault_mu_);
  fault_ = Error({Reason::kReadOnly}, "the server is read-only until it restarts: {}", why);
  Log(Level::kError, "stopped writing", {{"error", why}});
  return fault_;
}

absl::Status Ledger::Health() {
  RETURN_IF_ERROR(blobs_.Health());
  const MutexLock lock(fault_mu_);
  return fault_;
}

absl::Status Ledger::ForgetCondemned(std::span<const std::string> blobs) {
  RowChanges changes;
  for (const std::string& blob : blobs) changes[keys::Of(keys::kCondemned, blob)] = std::nullopt;
  return changes.empty() ? absl::OkStatus() : rows_.Write(changes);
}

absl::Status Ledger::Maintain() {
  const MutexLock lock(upkeep_mu_);
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows_).Applied());
  if (applied.number() == flushed_ || !Health().ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Space space, blobs_.GetSpace());
  if (space.free_bytes < kRoomToFlushBytes) return absl::OkStatus();
  // A snapshot costs as much as the catalog is large, so a large catalog takes them less often.
  const uint64_t due = std::max<uint64_t>(records_per_snapshot_, applied.checkpoints() / 4);
  absl::Status taken;
  if (applied.number() >= std::max(snapshotted_, snapshot_tried_) + due) {
    snapshot_tried_ = applied.number();
    taken = TakeSnapshot();
  }
  RETURN_IF_ERROR(rows_.Flush());
  flushed_ = applied.number();
  return taken;
}

absl::Status Ledger::Audit() {
  const MutexLock lock(upkeep_mu_);
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows_).Applied());
  absl::Status sound = snapshotted_ > 0 ? CheckSnapshot(blobs_, snapshotted_) : absl::OkStatus();
  v1::LogRecord record;
  for (uint64_t number = snapshotted_ + 1; sound.ok() && number <= applied.number(); ++number) {
    sound = GetRecord(blobs_, NumberedName(kLogFolder, number), RecordKind::kLog, &record);
  }
  if (!absl::IsNotFound(sound) && !absl::IsDataLoss(sound)) return sound;
  Log(Level::kError, "the log is damaged; replacing it with a snapshot", {{"error", sound}});
  RETURN_IF_ERROR(Append(Reserve::kMayUse, NewEpoch));  // The snapshot needs a number of its own.
  return TakeSnapshot();
}

absl::Status Ledger::TakeSnapshot() {
  RETURN_IF_ERROR(ForgetOldOutcomes());
  const absl::StatusOr<uint64_t> written = WriteSnapshot(blobs_, rows_);
  // What a failure or a crash has left may be why the disk is full.
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, Catalog(rows_).Applied());
  DeleteUnfinishedSnapshots(blobs_, applied.number()).IgnoreError();
  ASSIGN_OR_RETURN(const uint64_t number, written);
  // The previous snapshot and the records since stay, in case this one rots.
  return Trim(std::exchange(snapshotted_, number));
}

absl::Status Ledger::ForgetOldOutcomes() {
  const MutexLock lock(mu_);
  const int64_t oldest_us = absl::ToUnixMicros(clock_.Wall() - kOutcomeLife);
  RowChanges changes;
  v1::OutcomeRow outcome;
  RETURN_IF_ERROR(rows_.Scan(keys::kOutcome, "", [&](std::string_view id, std::string_view value) {
    if (ParseRow(value, &outcome).ok() && outcome.time_us() < oldest_us) {
      changes[keys::Of(keys::kOutcome, id)] = std::nullopt;
    }
    return true;
  }));
  return rows_.Write(changes);
}

absl::Status Ledger::Trim(uint64_t through) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> log, ListNumbers(blobs_, kLogFolder));
  for (const uint64_t number : log) {
    if (number > through) break;
    // A new-epoch record is what stops the server that it replaced, however long that one sleeps.
    ASSIGN_OR_RETURN(const auto epoch, rows_.Get(keys::Of(keys::kEpoch, number)));
    if (!epoch) RETURN_IF_ERROR(blobs_.Delete(NumberedName(kLogFolder, number)));
  }
  return DeleteSnapshotsBefore(blobs_, through);
}

}  // namespace shardkeep::server
