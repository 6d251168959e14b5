// A sync keeps no state of its own. It compares the two listings, and each step that it then takes
// is one atomic call. So after a kill, the next sync finds what is left to do.
#include "client/copy/sync.h"

#include <algorithm>
#include <map>
#include <set>

#include "client/copy/copy.h"
#include "common/names.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// Commits wake a follower, but edits of labels and tags do not.
constexpr absl::Duration kLookForEditsEvery = absl::Seconds(2);

// A checkpoint of the source, and the destination's checkpoint of the name that it is to have.
struct Pairing {
  CheckpointInfo source;
  std::string name;
  std::optional<CheckpointInfo> there = {};

  bool is_copied() const { return there && there->content_id == source.content_id; }
};

class Syncer {
 public:
  Syncer(const Client& from, const Client& to, const SyncOptions& options)
      : from_(from), to_(to), options_(options), call_(options.call) {}

  absl::Status SyncRun(const std::vector<CheckpointInfo>& sources, std::string_view run) {
    std::vector<Pairing> pairings;
    pairings.reserve(sources.size());
    for (const CheckpointInfo& source : sources) {
      pairings.push_back({source, fmt::format("{}/{}", run, LeafOf(source.name))});
    }
    RETURN_IF_ERROR(FindCounterparts(pairings, run));
    ASSIGN_OR_RETURN(const Retention rules, Admin(to_).GetRetention(run, call_));
    if (rules != Retention()) DropExpired(pairings);
    uint64_t last_version = 0;
    for (Pairing& pairing : pairings) {
      RETURN_IF_ERROR(Settle(pairing, last_version));
      if (pairing.is_copied()) last_version = std::max(last_version, pairing.there->version);
    }
    return absl::OkStatus();
  }

  absl::Status SyncOne(CheckpointInfo source, std::string name) {
    RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
    std::vector<Pairing> one = {{std::move(source), name}};
    RETURN_IF_ERROR(FindCounterparts(one, RunOf(name)));
    RETURN_IF_ERROR(Settle(one[0], 0));
    return one[0].is_copied() ? absl::OkStatus()
                              : NotFound("{} was deleted meanwhile", one[0].source.name);
  }

 private:
  // Every conflict is found here, before anything is changed.
  absl::Status FindCounterparts(std::vector<Pairing>& pairings, std::string_view run) {
    ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> listed, to_.List(run, call_));
    std::map<std::string_view, const CheckpointInfo*> by_name;
    for (const CheckpointInfo& info : listed) by_name[info.name] = &info;
    for (Pairing& pairing : pairings) {
      const auto found = by_name.find(pairing.name);
      if (found == by_name.end()) continue;
      pairing.there = *found->second;
      if (pairing.is_copied() || options_.overwrite || copied_.contains(found->second->content_id))
        continue;
      return Error(absl::StatusCode::kAlreadyExists,
                   "the destination has another checkpoint named {}; ask to overwrite it, or sync "
                   "to another name",
                   pairing.name);
    }
    return absl::OkStatus();
  }

  // What is missing before a checkpoint that was copied has been taken by the destination's rules.
  static void DropExpired(std::vector<Pairing>& pairings) {
    uint64_t last_copied = 0;
    for (const Pairing& it : pairings)
      last_copied = it.is_copied() ? it.source.version : last_copied;
    std::erase_if(pairings, [&](const Pairing& it) {
      return !it.there && it.source.version < last_copied && it.source.tags.empty();
    });
  }

  // Leaves the destination with the checkpoint, at a version above `last_version`, unless it has
  // been deleted from the source since the listing.
  absl::Status Settle(Pairing& pairing, uint64_t last_version) {
    std::optional<SyncChange> change;
    if (pairing.is_copied()) {
      const CheckpointInfo before = *pairing.there;
      const absl::Status status = Update(pairing, last_version);
      if (absl::IsNotFound(status)) pairing.there.reset();  // Retention has taken it meanwhile.
      if (pairing.there) RETURN_IF_ERROR(status);
      if (pairing.there && !LooksTheSame(before, *pairing.there)) change = SyncChange::kUpdated;
    }
    if (!pairing.is_copied()) {
      const CopyOptions copy{call_, /*overwrite=*/pairing.there.has_value(), options_.compress,
                             /*moves_parent=*/true};
      absl::StatusOr<CheckpointInfo> made =
          CopyBetween(from_, pairing.source.name, to_, pairing.name, copy);
      if (absl::IsNotFound(made.status()) &&
          absl::IsNotFound(from_.Get(pairing.source.name, call_).status())) {
        return absl::OkStatus();
      }
      ASSIGN_OR_RETURN(pairing.there, std::move(made));
      // It may have been overwritten or labelled since the listing, and the copy is of the newer.
      pairing.source.content_id = pairing.there->content_id;
      pairing.source.labels = pairing.there->labels;
      RETURN_IF_ERROR(Update(pairing, 0));
      change = SyncChange::kCopied;
    }
    copied_.insert(pairing.source.content_id);
    if (change && options_.on_change) options_.on_change(*change, *pairing.there);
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
      ASSIGN_OR_RETURN(there, admin.Label(pairing.name, labels, call_));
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
  // The contents that this sync has seen at both ends. It may replace them when the source does.
  std::set<uint64_t> copied_;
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
    ASSIGN_OR_RETURN(Follower follower, from.Follow(source_run, {.newest = true, .call = call}));
    for (;;) {
      ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> sources, from.List(source_run, call));
      RETURN_IF_ERROR(syncer.SyncRun(sources, run));
      RETURN_IF_ERROR(follower.Next(kLookForEditsEvery, call).status());
    }
  }
  ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> sources, from.List(source_run, call));
  if (!sources.empty()) return syncer.SyncRun(sources, run);
  if (!CheckpointName::Parse(source).ok()) return NotFound("run {} has no checkpoints", source_run);
  ASSIGN_OR_RETURN(CheckpointInfo one, from.Get(source, call));
  ASSIGN_OR_RETURN(std::string name, NameOfCopy(one, source, to, destination, call));
  return syncer.SyncOne(std::move(one), std::move(name));
}

}  // namespace shardkeep::internal
