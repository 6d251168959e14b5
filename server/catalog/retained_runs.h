// Keeps a RetainedRun in step with the catalog, for each run that was saved to lately under a
// policy.
//
// A run is read in once, without the ledger's lock. From then on the ledger shows it every change.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/mutex.h"
#include "server/catalog/catalog.h"
#include "server/catalog/retention.h"

namespace shardkeep::server {

// Thread-safe.
class RetainedRuns {
 public:
  struct Verdict {
    std::vector<std::string> expired;
    int64_t kept = 0;
  };

  explicit RetainedRuns(const Catalog& catalog) : catalog_(catalog) {}

  // Reads a run that is not kept here, with a policy that need not be its own.
  absl::StatusOr<RetainedRun> Read(std::string_view run, const v1::Retention& policy) const;

  // Reads the run in with its own policy, unless it is here.
  absl::Status Prepare(std::string_view run);
  // For inside Ledger::Append. Nothing if the run must be prepared again, as after a change of
  // policy.
  std::optional<Verdict> Judge(std::string_view run, absl::Time now);
  // For Ledger::Observe.
  void Apply(const RowChanges& changes);

 private:
  struct Kept {
    std::optional<RetainedRun> run;
    // While it is being read: the changes to its rows since before that began, by version.
    std::vector<std::pair<uint64_t, std::optional<std::string>>> backlog;
    uint64_t used = 0;
  };

  // False if the run can no longer be trusted.
  static bool Apply(RetainedRun& run, uint64_t version, const std::optional<std::string>& row);
  void MakeRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Catalog& catalog_;
  Mutex reading_mu_ ABSL_ACQUIRED_BEFORE(mu_);  // One run is read in at a time.
  Mutex mu_;
  std::map<std::string, Kept, std::less<>> runs_ ABSL_GUARDED_BY(mu_);
  uint64_t uses_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace shardkeep::server
