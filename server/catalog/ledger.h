// The one commit point: every change to the store is the creation of the next log record.
//
// A record is durable before the catalog shows it, so nothing that a client has seen can be undone
// by a crash. Records are created only if absent, so of two servers on one store the later one's
// new-epoch record takes the earlier one's next number and stops it for good.
//
// An object store can leave a record in doubt: its PUT may land long after we gave up. Nothing else
// is decided until that number is settled, by trying to take it with a record that changes nothing.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>

#include "common/clock.h"
#include "common/mutex.h"
#include "server/catalog/catalog.h"
#include "server/catalog/recovery.h"

namespace shardkeep::server {

// Thread-safe. A change holds the ledger's lock while its record is written, so whatever calls
// Append may wait as long as the storage does. Health and the catalog's answers never wait for it.
class Ledger {
 public:
  Ledger(BlobStore& blobs, Rows& rows, const Clock& clock, uint64_t records_per_snapshot)
      : blobs_(blobs), rows_(rows), clock_(clock), records_per_snapshot_(records_per_snapshot) {}

  // Recovers the catalog and takes the store over. Returns whether the store is new.
  absl::StatusOr<bool> Start(OnLogDamage on_damage);

  // `observer` is shown what each later record changes, once the catalog has it and before the next
  // is decided. It replaces any earlier one.
  void Observe(std::function<void(const RowChanges&)> observer);

  // Runs `decide` while nothing else can change the catalog. It is given the next record, with its
  // number and time, and sets the change or leaves it unset to do nothing.
  //
  // OK survives power loss. After Reason::kReadOnly the change may appear at the next start, and
  // after kObjectStore once it is settled; after any other error it never will.
  absl::Status Append(Reserve reserve, absl::FunctionRef<absl::Status(v1::LogRecord&)> decide);

  // After OK, the catalog shows whether the last failed Append took effect. Usually does nothing.
  absl::Status Settle() { return has_doubts_ ? CatchUp() : absl::OkStatus(); }
  // The same, but UNAVAILABLE where it would have to queue behind another attempt.
  absl::Status TrySettle();
  // The same as Settle, and it waits for an Append that is under way.
  absl::Status CatchUp();

  // Looks for a successor's record, so that a server with nothing to write learns of it too.
  absl::Status CheckNotReplaced();
  const Clock& clock() const { return clock_; }
  bool replaced() const { return replaced_; }

  // OK, or why nothing can be appended any more.
  absl::Status Health();

  // Notes that condemned blobs are gone. This needs no record: deleting them again is harmless.
  absl::Status ForgetCondemned(std::span<const std::string> blobs);

  // Keeps start-up short: flushes the catalog, and replaces a long log with a snapshot.
  absl::Status Maintain();

  // Reads everything that a rebuild would, and if any of it is lost, takes a snapshot in its place.
  absl::Status Audit();

 private:
  absl::Status TakeOver(OnLogDamage on_damage);
  absl::StatusOr<v1::LogRecord> NextRecord() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Both are ALREADY_EXISTS if another server has taken the number.
  absl::Status PutEpoch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Put(const v1::LogRecord& record, Reserve reserve) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Replaced();
  absl::Status Stop(std::string_view why);
  absl::Status TakeSnapshot() ABSL_EXCLUSIVE_LOCKS_REQUIRED(upkeep_mu_);
  absl::Status ForgetOldOutcomes();
  absl::Status Trim(uint64_t through);

  BlobStore& blobs_;
  Rows& rows_;
  const Clock& clock_;
  const uint64_t records_per_snapshot_;

  Mutex upkeep_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  uint64_t flushed_ ABSL_GUARDED_BY(upkeep_mu_) = 0;
  uint64_t snapshotted_ ABSL_GUARDED_BY(upkeep_mu_) = 0;
  // One that fails costs as much, so it is not tried again any sooner.
  uint64_t snapshot_tried_ ABSL_GUARDED_BY(upkeep_mu_) = 0;
  Mutex mu_;
  std::function<void(const RowChanges&)> observer_ ABSL_GUARDED_BY(mu_);
  // The nonces of our records that may hold the next number.
  std::set<uint64_t> in_doubt_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> has_doubts_ = false;
  std::atomic<int> appending_ = 0;
  std::atomic<bool> replaced_ = false;
  Mutex fault_mu_;
  absl::Status fault_ ABSL_GUARDED_BY(fault_mu_);
};

}  // namespace shardkeep::server
