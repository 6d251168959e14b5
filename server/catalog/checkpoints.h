// The changes that clients make to names, each decided and logged in one step.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/catalog/followers.h"
#include "server/catalog/ledger.h"
#include "server/catalog/retained_runs.h"

namespace shardkeep::server {

struct RetentionOutcome {
  std::vector<v1::Checkpoint> deleted;
  int64_t kept = 0;
};

// Thread-safe. Results are as for Ledger::Append. A call repeated with the same `request_id`, other
// than 0, changes nothing and gets the first answer.
class Checkpoints {
 public:
  // It is the ledger's observer while it lives.
  Checkpoints(const Catalog& catalog, Ledger& ledger, Followers& followers);
  ~Checkpoints() { ledger_.Observe(nullptr); }

  // The version that writing to `name` would replace, or 0 if none. Fails if that is not allowed.
  absl::StatusOr<uint64_t> VersionToReplace(const CheckpointName& name, bool overwrite) const;

  // Publishes a manifest if the name still has the version that the save began with, or has none.
  // DATA_LOSS if a piece that it uses is known to be damaged.
  absl::StatusOr<v1::Checkpoint> Commit(const CheckpointName& name, v1::CommitRecord commit,
                                        v1::RequestKey request, bool overwrite,
                                        uint64_t seen_version, bool fills_gap);

  absl::Status Delete(const CheckpointName& name, uint64_t request_id);
  absl::StatusOr<v1::Checkpoint> Copy(const CheckpointName& source,
                                      const CheckpointName& destination, bool overwrite,
                                      uint64_t request_id);
  absl::StatusOr<v1::Checkpoint> SetPinned(const CheckpointName& name, bool pinned);

  // These give the checkpoint as it then is. None applies retention, so a slip can be undone until
  // the run's next commit.
  absl::StatusOr<v1::Checkpoint> EditLabels(const CheckpointName& name,
                                            const std::map<std::string, std::string>& set,
                                            std::span<const std::string> remove, uint64_t version,
                                            uint64_t request_id);
  absl::StatusOr<v1::Checkpoint> SetTag(const CheckpointName& name, std::string_view tag,
                                        uint64_t request_id);
  absl::StatusOr<v1::Checkpoint> DeleteTag(const CheckpointName& tag, uint64_t request_id);

  absl::StatusOr<RetentionOutcome> SetRetention(std::string_view run, const v1::Retention& policy,
                                                bool dry_run);

  // The runs that have had a commit since the last call.
  std::set<std::string> TakeSavedRuns();

 private:
  absl::StatusOr<RetentionOutcome> Retain(std::string_view run);
  absl::StatusOr<RetentionOutcome> LookUp(const RetainedRuns::Verdict& verdict) const;
  void RetainAfterCommit(const v1::Checkpoint& committed);
  // Makes `checkpoint` the one that `record` publishes, as its run's latest.
  absl::Status Stamp(const v1::LogRecord& record, v1::Checkpoint& checkpoint) const;
  // Logs the change that `decide` puts in the record, and gives the checkpoint that it changed.
  absl::StatusOr<v1::Checkpoint> Edit(const CheckpointName& name, uint64_t request_id,
                                      Reserve reserve,
                                      absl::FunctionRef<absl::Status(v1::LogRecord&)> decide);

  // Labels `record` with the request, and returns the earlier outcome if there is one.
  Catalog::Maybe<v1::OutcomeRow> Identify(const CheckpointName& name, uint64_t request_id,
                                          v1::LogRecord& record) const;

  const Catalog& catalog_;
  Ledger& ledger_;
  RetainedRuns retained_;
  Mutex mu_;
  std::set<std::string> saved_runs_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
