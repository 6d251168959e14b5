#include "server/store/background.h"

#include "server/base/logging.h"
#include "server/store/store.h"
#include "server/store/verify.h"

namespace shardkeep::server {
namespace {

constexpr int kLeasesBetweenFullCollections = 6;
// Throttled compaction can take hours, and what is deleted meanwhile must not wait for it.
constexpr absl::Duration kCompactionTurn = absl::Seconds(10);

// Returns whether the work went well.
bool Report(std::string_view event, const absl::Status& status) {
  if (!status.ok() && !absl::IsCancelled(status)) Log(Level::kError, event, {{"error", status}});
  return status.ok();
}

absl::Status KeepHouse(Store& store) {
  store.loads.Expire();
  store.attempts.Expire();
  if (!store.ledger.Health().ok()) return absl::OkStatus();
  RETURN_IF_ERROR(store.ledger.Settle());
  RETURN_IF_ERROR(store.ledger.CheckNotReplaced());
  return store.ledger.Maintain();
}

}  // namespace

Background::Background(Store& store, const UpkeepOptions& options)
    : store_(store),
      options_(options),
      deadlines_(absl::Milliseconds(50),
                 [&store] {
                   store.saves.Tick();
                   store.loads.Tick();
                   store.followers.Tick(store.clock.Steady());
                 }),
      housekeeping_(absl::Seconds(10),
                    [&store] { Report("cannot maintain the log", KeepHouse(store)); }),
      collector_([this] { CollectForever(); }),
      scrubber_([this] { ScrubForever(); }) {}

absl::Status Background::Throttle(int64_t bytes) {
  const bool going = stop_.Sleep(absl::Seconds(bytes) / options_.bytes_per_second);
  return going ? absl::OkStatus() : absl::CancelledError("the server is stopping");
}

void Background::CollectForever() {
  const absl::Duration lease = store_.leases.period();
  // An operator's collection is waiting for this one to end.
  const Pace pace = [&](int64_t bytes) {
    return Throttle(store_.collector->contended() ? 0 : bytes);
  };
  absl::Time full_at = store_.clock.Steady() + lease;
  for (absl::Duration pause = absl::Seconds(1); stop_.Sleep(pause);) {
    const bool full = store_.clock.Steady() >= full_at;
    const absl::StatusOr<Collection> done =
        store_.collector->Collect(full ? Collector::Reach::kEverything : Collector::Reach::kRecent,
                                  /*dry_run=*/false, pace, kCompactionTurn);
    pause = Report("cannot collect", done.status()) ? absl::Seconds(1) : absl::Minutes(1);
    if (full) full_at = store_.clock.Steady() + kLeasesBetweenFullCollections * lease;
  }
}

void Background::ScrubForever() {
  Report("cannot audit the log", store_.ledger.Audit());
  if (options_.scrub_interval == absl::ZeroDuration()) return;
  // When the last scrub ran is not stored, so the first comes soon.
  for (absl::Duration pause = std::min(options_.scrub_interval, absl::Hours(1)); stop_.Sleep(pause);
       pause = options_.scrub_interval) {
    if (Report("cannot scrub", Scrub(store_, [&](int64_t bytes) { return Throttle(bytes); }))) {
      Log(Level::kInfo, "scrubbed");
    }
  }
}

}  // namespace shardkeep::server
