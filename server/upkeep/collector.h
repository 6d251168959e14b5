// Reclaims the space of what no checkpoint and no lease needs, beside live traffic.
//
// A piece is live while any manifest that uses it is uncondemned, and a manifest is condemned only
// when it has neither a name nor a lease. A blob is deleted only after a logged record condemns it,
// so a crash at any point leaves garbage at worst.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "server/catalog/checkpoints.h"
#include "server/catalog/content_index.h"
#include "server/upkeep/compaction.h"

namespace shardkeep::server {

struct Collection {
  int64_t freed_bytes = 0;
  int64_t deleted_packs = 0;
  int64_t moved_bytes = 0;
  // If not zero, nothing was done, because leases from before the start may still be claimed.
  absl::Duration wait;
};

// Thread-safe; one collection runs at a time.
class Collector {
 public:
  enum class Reach {
    // Only what the checkpoints saved or deleted since the last collection use, and what that one
    // left. Costs nothing if there is none of those.
    kRecent,
    // Every pack, and blobs that no commit came for.
    kEverything,
  };

  Collector(ContentIndex& contents, Checkpoints& checkpoints, const Catalog& catalog,
            Ledger& ledger, Leases& leases, Inspector& inspector, Metrics& metrics,
            const Clock& clock, absl::Time not_before)
      : contents_(contents),
        blobs_(contents.blobs()),
        checkpoints_(checkpoints),
        catalog_(catalog),
        ledger_(ledger),
        leases_(leases),
        inspector_(inspector),
        metrics_(metrics),
        clock_(clock),
        not_before_(not_before) {}

  // Once it has run for `turn`, it leaves the rest of the compaction to the next collection.
  absl::StatusOr<Collection> Collect(Reach reach, bool dry_run, const Pace& pace,
                                     absl::Duration turn = absl::InfiniteDuration());

  // For when no client of an earlier server can come back.
  void StopWaiting() {
    const MutexLock lock(mu_);
    not_before_ = absl::InfinitePast();
  }

  // Whether a collection is waiting for another to end.
  bool contended() const { return running_ > 1; }

 private:
  // What one collection has found so far.
  struct Pass {
    bool dry_run = false;
    absl::Time turn_end;
    std::vector<ManifestId> manifests;  // Condemned, or would be.
    std::set<PackId> packs;             // To be looked at.
    std::set<PackId> fragments;         // Those of them that are to be merged, however live.
    std::vector<SparsePack> sparse;
    Collection result;
  };

  // Appends a record whose `decide` calls Leases::Claim.
  absl::Status AppendClaiming(absl::FunctionRef<absl::Status(v1::LogRecord&)> decide);
  absl::Status CondemnManifests(Pass& pass);
  absl::Status CondemnOrphans(Pass& pass);
  absl::Status FindFragments(Reach reach, Pass& pass);
  absl::Status FindFragmentsOf(std::string_view run, Pass& pass);
  absl::Status CondemnEmptyPacks(Pass& pass);
  absl::Status NoteIfSparse(v1::PackRecord pack, PieceSets live, Pass& pass);
  absl::Status CompactSparsePacks(Pass& pass, const Pace& pace) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status DeleteCondemned(const Pace& pace);
  absl::StatusOr<Collection> Run(Reach reach, bool dry_run, const Pace& pace, absl::Duration turn)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  ContentIndex& contents_;
  BlobStore& blobs_;
  Checkpoints& checkpoints_;
  const Catalog& catalog_;
  Ledger& ledger_;
  Leases& leases_;
  Inspector& inspector_;
  Metrics& metrics_;
  const Clock& clock_;
  std::atomic<int> running_ = 0;
  Mutex mu_;
  absl::Time not_before_ ABSL_GUARDED_BY(mu_);
  std::set<PackId> postponed_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
