#include "server/catalog/retained_runs.h"

#include <algorithm>

#include "common/status.h"
#include "server/catalog/keys.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

constexpr size_t kMaxRetainedRuns = 1024;

}  // namespace

absl::StatusOr<RetainedRun> RetainedRuns::Read(std::string_view run,
                                               const v1::Retention& policy) const {
  RetainedRun read(FromProto(policy));
  RETURN_IF_ERROR(catalog_.ForEachInRun(run, 0, [&](const v1::Checkpoint& checkpoint) {
    PutInRun(checkpoint, read);
    return true;
  }));
  return read;
}

absl::Status RetainedRuns::Prepare(std::string_view run) {
  const auto is_here = [&] {
    const MutexLock lock(mu_);
    const auto found = runs_.find(run);
    return found != runs_.end() && found->second.run;
  };
  if (is_here()) return absl::OkStatus();
  const MutexLock reading(reading_mu_);
  if (is_here()) return absl::OkStatus();
  {
    const MutexLock lock(mu_);
    MakeRoom();
    runs_[std::string(run)].used = ++uses_;
  }
  // Each change is now in what is read, or in the backlog, or harmlessly in both.
  const absl::StatusOr<v1::Retention> policy = catalog_.RetentionOf(run);
  absl::StatusOr<RetainedRun> read = policy.ok() ? Read(run, *policy) : policy.status();

  const MutexLock lock(mu_);
  const auto found = runs_.find(run);
  if (found == runs_.end()) return read.status();
  const auto apply = [&](const auto& change) { return Apply(*read, change.first, change.second); };
  if (!read.ok() || !std::ranges::all_of(std::exchange(found->second.backlog, {}), apply)) {
    runs_.erase(found);
    return read.status();
  }
  found->second.run = *std::move(read);
  return absl::OkStatus();
}

void RetainedRuns::MakeRoom() {
  if (runs_.size() < kMaxRetainedRuns) return;
  runs_.erase(std::ranges::min_element(runs_, {}, [](const auto& it) { return it.second.used; }));
}

std::optional<RetainedRuns::Verdict> RetainedRuns::Judge(std::string_view run, absl::Time now) {
  const MutexLock lock(mu_);
  const auto found = runs_.find(run);
  if (found == runs_.end()) return std::nullopt;
  Kept& kept = found->second;
  if (!kept.run) return std::nullopt;
  kept.used = ++uses_;
  Verdict verdict{kept.run->Expired(now)};
  verdict.kept = static_cast<int64_t>(kept.run->size() - verdict.expired.size());
  return verdict;
}

bool RetainedRuns::Apply(RetainedRun& run, uint64_t version,
                         const std::optional<std::string>& row) {
  v1::Checkpoint checkpoint;
  if (row && !ParseRow(*row, &checkpoint).ok()) return false;
  row ? PutInRun(checkpoint, run) : run.Erase(version);
  return true;
}

void RetainedRuns::Apply(const RowChanges& changes) {
  const MutexLock lock(mu_);
  for (const auto& [key, row] : changes) {
    if (key.starts_with(keys::kRetention)) runs_.erase(key.substr(keys::kRetention.size()));
    if (!key.starts_with(keys::kOrder)) continue;
    const auto found = runs_.find(keys::RunOfOrder(key));
    if (found == runs_.end()) continue;
    const uint64_t version = FromBigEndian(key.substr(key.find('\0') + 1));
    Kept& kept = found->second;
    if (!kept.run) {
      kept.backlog.emplace_back(version, row);
    } else if (!Apply(*kept.run, version, row)) {
      runs_.erase(found);
    }
  }
}

}  // namespace shardkeep::server
