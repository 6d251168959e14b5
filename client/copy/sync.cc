// A sync keeps no state of its own. It compares the two listings, and each step that it then takes
// is one atomic call. So after a kill, the next sync finds what is left to do.
#include "client/copy/sync.h"

#include <algorithm>
#include <map>

#include "client/copy/copy.h"
#include "client/copy/sync_plan.h"
#include "common/names.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// Commits wake a follower, but edits of labels and tags do not.
constexpr absl::Duration kLookForEditsEvery = absl::Seconds(2);

class Syncer {
 public:
  Syncer(const Client& from, const Client& to, const SyncOptions& options)
      : from_(from), to_(to), options_(options), call_(options.call) {}

  absl::Status SyncRun(const std::vector<CheckpointInfo>& sources, std::string_view run) {
    std::vector<Pairing> wanted;
    wanted.reserve(sources.size());
    for (const CheckpointInfo& source : sources) {
      wanted.push_back({source, fmt::format("{}/{}", run, LeafOf(source.name))});
    }
    ASSIGN_OR_RETURN(SyncPlan plan, Compare(wanted, run));
    // A tag protects what is to be replaced, until the checkpoint that now has the tag has come.
    const auto is_held = [](const Pairing& it) {
      return it.there && !it.is_copied() && !it.there->tags.empty();
    };
    if (std::erase_if(plan.in_order, is_held) > 0) {
      RETURN_IF_ERROR(CarryOut(plan));
      ASSIGN_OR_RETURN(plan, Compare(wanted, run));
    }
    return CarryOut(plan);
  }

  absl::Status SyncOne(const CheckpointInfo& source, const std::string& name) {
    RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
    ASSIGN_OR_RETURN(SyncPlan plan, Compare({{source, name}}, RunOf(name)));
    RETURN_IF_ERROR(CarryOut(plan));
    return seen_.contains(name) ? absl::OkStatus()
                                : NotFound("{} was deleted meanwhile", source.name);
  }

 private:
  absl::StatusOr<SyncPlan> Compare(std::vector<Pairing> wanted, std::string_view run) const {
    SyncDestination destination{.may_overwrite = options_.overwrite, .seen = seen_};
    ASSIGN_OR_RETURN(destination.rules, Admin(to_).GetRetention(run, call_));
    ASSIGN_OR_RETURN(destination.listed, to_.List(run, call_));
    return SyncPlan::Make(std::move(wanted), destination);
  }

  absl::Status CarryOut(SyncPlan& plan) {
    for (const Pairing& it : plan.expired) {
      if (std::exchange(seen_[it.name], it.source.content_id) != it.source.content_id) {
        Report(SyncChange::kPassedOver, it.source);
      }
    }
    auto copies_ahead = std::ranges::count_if(plan.in_order, &Pairing::is_copied);
    uint64_t last_version = 0;
    for (Pairing& pairing : plan.in_order) {
      copies_ahead -= pairing.is_copied() ? 1 : 0;
      RETURN_IF_ERROR(Settle(pairing, last_version, /*fills_gap=*/copies_ahead > 0));
      if (pairing.there && pairing.is_copied())
        last_version = std::max(last_version, pairing.there->version);
    }
    return absl::OkStatus();
  }

  void Report(SyncChange change, const CheckpointInfo& info) const {
    if (options_.on_change) options_.on_change(change, info);
  }

  // Whether a copy failed because the source has moved on. A follower then hears of any new
  // version.
  bool IsOvertaken(const absl::Status& failure, const CheckpointInfo& source) const {
    if (!absl::IsNotFound(failure) && !absl::IsAborted(failure)) return false;
    const absl::StatusOr<CheckpointInfo> now = from_.Get(source.name, call_);
    return now.ok() ? options_.follow && now->version != source.version
                    : absl::IsNotFound(now.status());
  }

  // Leaves the destination with the checkpoint, at a version above `last_version`, unless it has
  // been deleted from the source since the listing.
  absl::Status Settle(Pairing& pairing, uint64_t last_version, bool fills_gap) {
    std::optional<SyncChange> change;
    if (pairing.is_copied()) {
      const CheckpointInfo before = *pairing.there;
      const absl::Status status = Update(pairing, last_version);
      if (absl::IsNotFound(status)) pairing.there.reset();  // Retention has taken it meanwhile.
      if (pairing.there) RETURN_IF_ERROR(status);
      if (pairing.there && !LooksTheSame(before, *pairing.there)) change = SyncChange::kUpdated;
    }
    if (!pairing.is_copied() && !pairing.is_own) {
      const CopyOptions copy{call_, /*overwrite=*/pairing.there.has_value(), options_.compress,
                             /*moves_parent=*/true, fills_gap};
      absl::StatusOr<CheckpointInfo> made =
          CopyBetween(from_, pairing.source.name, to_, pairing.name, copy);
      if (IsOvertaken(made.status(), pairing.source)) return absl::OkStatus();
      ASSIGN_OR_RETURN(pairing.there, std::move(made));
      // It may have been overwritten or labelled since the listing, and the copy is of the newer.
      pairing.source.content_id = pairing.there->content_id;
      pairing.source.labels = pairing.there->labels;
      RETURN_IF_ERROR(Update(pairing, 0));
      change = SyncChange::kCopied;
    }
    if (!pairing.is_own) seen_[pairing.name] = pairing.source.content_id;
    if (change) Report(*change, *pairing.there);
    return absl::OkStatus();
  }

  static bool LooksTheSame(const CheckpointInfo& a, const CheckpointInfo& b) {
    return a.version == b.version && a.labels == b.labels && a.tags == b.tags;
  }

  // Labels and tags come first, so that retention sees them.
  absl::Status Update(Pairing& pairing, uint64_t last_version) const {
    const Admin admin(to_);
    CheckpointInfo& there = *pairing.there;
    std::map<std::string, std::optional<std::string>> labels;
    std::ranges::set_difference(pairing.source.labels, there.labels,
                                std::inserter(labels, labels.end()));
    if (!labels.empty()) {
      ASSIGN_OR_RETURN(there, admin.Label(pairing.name, labels, call_, there.version));
    }
    for (const std::string& tag : pairing.source.tags) {
      if (std::ranges::binary_search(there.tags, tag)) continue;
      ASSIGN_OR_RETURN(there, admin.Tag(pairing.name, tag, call_));
    }
    if (there.version < last_version) {
      ASSIGN_OR_RETURN(there, admin.Copy(pairing.name, pairing.name, /*overwrite=*/true, call_));
    }
    return absl::OkStatus();
  }

  const Client& from_;
  const Client& to_;
  const SyncOptions& options_;
  const CallOptions& call_;
  // By the destination's name, the source's contents that this sync has dealt with.
  std::map<std::string, uint64_t> seen_;
};

// The name for the copy of one checkpoint, which was asked for as `source`.
absl::StatusOr<std::string> NameOfCopy(const CheckpointInfo& info, std::string_view source,
                                       const Client& to, std::string_view destination,
                                       const CallOptions& call) {
  const auto in_run = [&](std::string_view run) {
    return fmt::format("{}/{}", run, LeafOf(info.name));
  };
  if (destination.find('/') == std::string_view::npos || destination == RunOf(source)) {
    return in_run(destination);
  }
  // The last component may be "latest" or a tag.
  if (destination.ends_with('/') || LeafOf(destination) == LeafOf(source))
    return in_run(RunOf(destination));
  ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> of_run, to.List(destination, call));
  return of_run.empty() ? std::string(destination) : in_run(destination);
}

std::string_view WithoutLastSlash(std::string_view run) {
  return run.ends_with('/') ? RunOf(run) : run;
}

}  // namespace

absl::Status Sync(const Client& from, std::string_view source, const Client& to,
                  std::string_view destination, const SyncOptions& options) {
  const CallOptions& call = options.call;
  const std::string_view source_run = WithoutLastSlash(source);
  const std::string_view run = WithoutLastSlash(destination);
  RETURN_IF_ERROR(ValidateRun(run));
  Syncer syncer(from, to, options);
  if (options.follow) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Follower> follower,
                     from.Follow(source_run, {.newest = true, .call = call}));
    for (;;) {
      ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> sources, from.List(source_run, call));
      RETURN_IF_ERROR(syncer.SyncRun(sources, run));
      RETURN_IF_ERROR(follower->Next(kLookForEditsEvery, call).status());
    }
  }
  ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> sources, from.List(source_run, call));
  if (!sources.empty()) return syncer.SyncRun(sources, run);
  if (!CheckpointName::Parse(source).ok()) return NotFound("run {} has no checkpoints", source_run);
  ASSIGN_OR_RETURN(const CheckpointInfo one, from.Get(source, call));
  ASSIGN_OR_RETURN(const std::string name, NameOfCopy(one, source, to, destination, call));
  return syncer.SyncOne(one, name);
}

}  // namespace shardkeep::internal
