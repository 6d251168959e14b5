#include "server/catalog/checkpoints.h"

#include "common/digest.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

absl::Status CheckNotKept(const v1::Checkpoint& checkpoint) {
  if (checkpoint.pinned()) {
    return Error({Reason::kPinned}, "{} is pinned; unpin it first", checkpoint.name());
  }
  if (checkpoint.tags().empty()) return absl::OkStatus();
  return Error({Reason::kPinned}, "{} has the tag {}; move or remove the tag first",
               checkpoint.name(), Quote(checkpoint.tags(0)));
}

uint64_t RequestKeyOf(const CheckpointName& name, uint64_t request_id) {
  return FromBigEndian(Sha256(BigEndian(request_id) + name.full()).substr(0, 8));
}

}  // namespace

Checkpoints::Checkpoints(const Catalog& catalog, Ledger& ledger, Followers& followers)
    : catalog_(catalog), ledger_(ledger), retained_(catalog) {
  ledger.Observe([this, &followers](const RowChanges& changes) {
    retained_.Apply(changes);
    followers.Apply(changes);
  });
}

absl::Status Checkpoints::Stamp(const v1::LogRecord& record, v1::Checkpoint& checkpoint) const {
  checkpoint.set_version(record.number());
  checkpoint.set_commit_time_us(record.time_us());
  ASSIGN_OR_RETURN(const auto latest, catalog_.Latest(RunOf(checkpoint.name())));
  const bool rewinds = latest && latest->name() != checkpoint.name() && latest->has_step() &&
                       checkpoint.has_step() && checkpoint.step() < latest->step();
  checkpoint.set_rewound_from(rewinds ? latest->name() : "");
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Checkpoints::VersionToReplace(const CheckpointName& name,
                                                       bool overwrite) const {
  ASSIGN_OR_RETURN(const std::optional<v1::Checkpoint> present, catalog_.Find(name));
  if (!present) return 0;
  if (present->name() != name.full()) {
    return Error(absl::StatusCode::kAlreadyExists,
                 "{} is a tag of {}; choose another name, or remove the tag", name.full(),
                 present->name());
  }
  if (!overwrite) {
    return Error(absl::StatusCode::kAlreadyExists,
                 "{} exists already; choose another name, or ask to overwrite it", name.full());
  }
  RETURN_IF_ERROR(CheckNotKept(*present));
  return present->version();
}

absl::StatusOr<v1::Checkpoint> Checkpoints::Commit(const CheckpointName& name,
                                                   v1::CommitRecord commit, v1::RequestKey request,
                                                   bool overwrite, uint64_t seen_version,
                                                   bool fills_gap) {
  v1::Checkpoint committed;
  RETURN_IF_ERROR(ledger_.Append(Reserve::kKeep, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const uint64_t version, VersionToReplace(name, overwrite));
    // If it was deleted meanwhile, as retention may do, nobody's work is lost by going ahead.
    if (version != seen_version && version != 0) {
      return Error({Reason::kOverwriteRace}, "another save wrote {} while this one was running",
                   name.full());
    }
    for (const v1::PieceSet& use : commit.uses()) {
      ASSIGN_OR_RETURN(const PackId origin, PackId::Decode(use.origin_pack_id()));
      ASSIGN_OR_RETURN(const SlotSet damaged, catalog_.DamagedSlots(origin));
      if (damaged.Overlaps(SlotSet(use.slots()))) return Damaged("a reused piece is damaged");
    }
    RETURN_IF_ERROR(Stamp(record, *commit.mutable_checkpoint()));
    if (fills_gap) commit.mutable_checkpoint()->clear_rewound_from();
    committed = commit.checkpoint();
    *record.mutable_request() = std::move(request);
    *record.mutable_commit() = std::move(commit);
    return absl::OkStatus();
  }));
  if (!fills_gap) RetainAfterCommit(committed);
  const MutexLock lock(mu_);
  saved_runs_.emplace(name.run());
  return committed;
}

std::set<std::string> Checkpoints::TakeSavedRuns() {
  const MutexLock lock(mu_);
  return std::exchange(saved_runs_, {});
}

Catalog::Maybe<v1::OutcomeRow> Checkpoints::Identify(const CheckpointName& name,
                                                     uint64_t request_id,
                                                     v1::LogRecord& record) const {
  if (request_id == 0) return std::nullopt;
  const uint64_t id = RequestKeyOf(name, request_id);
  record.mutable_request()->set_id(id);
  record.mutable_request()->add_request_ids(request_id);
  return catalog_.Outcome(id);
}

absl::Status Checkpoints::Delete(const CheckpointName& name, uint64_t request_id) {
  RETURN_IF_ERROR(ledger_.Append(Reserve::kMayUse, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const auto earlier, Identify(name, request_id, record));
    if (earlier) return absl::OkStatus();
    ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, catalog_.Get(name));
    if (checkpoint.name() != name.full()) {
      return InvalidArgument("{} is a tag of {}; untag removes it", name.full(), checkpoint.name());
    }
    RETURN_IF_ERROR(CheckNotKept(checkpoint));
    record.mutable_deletion()->add_names(checkpoint.name());
    return absl::OkStatus();
  }));
  Log(Level::kInfo, "deleted", {{"checkpoint", name.full()}});
  return absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> Checkpoints::Copy(const CheckpointName& source,
                                                 const CheckpointName& destination, bool overwrite,
                                                 uint64_t request_id) {
  if (source.project() != destination.project()) {
    return InvalidArgument("{} and {} are in different projects, which never share pieces",
                           source.full(), destination.full());
  }
  v1::Checkpoint copy;
  bool is_move = true;  // A repeated request has nothing to retain either.
  RETURN_IF_ERROR(ledger_.Append(Reserve::kKeep, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const auto earlier, Identify(destination, request_id, record));
    if (earlier) {
      copy = earlier->checkpoint();
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(copy, catalog_.Get(source));
    is_move = overwrite && copy.name() == destination.full();
    if (!is_move) {
      RETURN_IF_ERROR(VersionToReplace(destination, overwrite).status());
      copy.set_name(destination.full());
      copy.set_pinned(false);
      copy.clear_tags();
      copy.set_stored_bytes(0);
    }
    RETURN_IF_ERROR(Stamp(record, copy));
    *record.mutable_copy() = copy;
    return absl::OkStatus();
  }));
  if (!is_move) RetainAfterCommit(copy);
  return copy;
}

absl::StatusOr<v1::Checkpoint> Checkpoints::SetPinned(const CheckpointName& name, bool pinned) {
  v1::Checkpoint checkpoint;
  RETURN_IF_ERROR(ledger_.Append(Reserve::kMayUse, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(checkpoint, catalog_.Get(name));
    if (checkpoint.pinned() == pinned) return absl::OkStatus();
    checkpoint.set_pinned(pinned);
    record.mutable_pin()->set_name(checkpoint.name());
    record.mutable_pin()->set_pinned(pinned);
    return absl::OkStatus();
  }));
  return checkpoint;
}

absl::StatusOr<v1::Checkpoint> Checkpoints::Edit(
    const CheckpointName& name, uint64_t request_id, Reserve reserve,
    absl::FunctionRef<absl::Status(v1::LogRecord&)> decide) {
  if (request_id == 0) request_id = RandomId();  // The answer is the request's outcome.
  RETURN_IF_ERROR(ledger_.Append(reserve, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const auto earlier, Identify(name, request_id, record));
    return earlier ? absl::OkStatus() : decide(record);
  }));
  ASSIGN_OR_RETURN(const auto outcome, catalog_.Outcome(RequestKeyOf(name, request_id)));
  if (!outcome) return absl::InternalError("a change was made, but its outcome is not known");
  return outcome->checkpoint();
}

absl::StatusOr<v1::Checkpoint> Checkpoints::EditLabels(
    const CheckpointName& name, const std::map<std::string, std::string>& set,
    std::span<const std::string> remove, uint64_t version, uint64_t request_id) {
  return Edit(name, request_id, Reserve::kKeep, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, catalog_.Get(name));
    if (version != 0 && version != checkpoint.version()) {
      return Error({Reason::kOverwriteRace}, "{} has been overwritten, so it is not labelled",
                   checkpoint.name());
    }
    std::map<std::string, std::string> labels(checkpoint.labels().begin(),
                                              checkpoint.labels().end());
    for (const std::string& label : remove) labels.erase(label);
    for (const auto& [label, value] : set) labels[label] = value;
    RETURN_IF_ERROR(Annotate(ValidateLabels(labels), checkpoint.name()));
    record.mutable_labels()->set_name(checkpoint.name());
    record.mutable_labels()->mutable_labels()->insert(labels.begin(), labels.end());
    return absl::OkStatus();
  });
}

absl::StatusOr<v1::Checkpoint> Checkpoints::SetTag(const CheckpointName& name, std::string_view tag,
                                                   uint64_t request_id) {
  ASSIGN_OR_RETURN(const CheckpointName tag_name, name.Tag(tag));
  return Edit(tag_name, request_id, Reserve::kKeep, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, catalog_.Get(name));
    ASSIGN_OR_RETURN(const std::optional<v1::Checkpoint> holder, catalog_.Find(tag_name));
    if (holder && holder->name() == tag_name.full()) {
      return Error(absl::StatusCode::kAlreadyExists,
                   "{} is a checkpoint, so it cannot be a tag too", tag_name.full());
    }
    if (!holder || holder->name() != checkpoint.name()) {
      RETURN_IF_ERROR(CheckLimit("tags of one checkpoint", checkpoint.tags_size() + 1, kMaxTags));
    }
    record.mutable_tag()->set_tag(tag_name.full());
    record.mutable_tag()->set_name(checkpoint.name());
    return absl::OkStatus();
  });
}

absl::StatusOr<v1::Checkpoint> Checkpoints::DeleteTag(const CheckpointName& tag,
                                                      uint64_t request_id) {
  return Edit(tag, request_id, Reserve::kMayUse, [&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(const std::optional<v1::Checkpoint> holder, catalog_.Find(tag));
    if (!holder) return NotFound("there is no tag {}", tag.full());
    if (holder->name() == tag.full()) {
      return InvalidArgument("{} is a checkpoint; name the tag, as in {}/{}", tag.full(), tag.run(),
                             holder->tags().empty() ? "prod" : holder->tags(0));
    }
    record.mutable_tag()->set_tag(tag.full());
    return absl::OkStatus();
  });
}

absl::StatusOr<RetentionOutcome> Checkpoints::SetRetention(std::string_view run,
                                                           const v1::Retention& policy,
                                                           bool dry_run) {
  RETURN_IF_ERROR(ValidateRetention(policy));
  if (dry_run) {
    RETURN_IF_ERROR(ledger_.Settle());
    ASSIGN_OR_RETURN(const RetainedRun read, retained_.Read(run, policy));
    const std::vector<std::string> expired = read.Expired(ledger_.clock().Wall());
    return LookUp({expired, static_cast<int64_t>(read.size() - expired.size())});
  }
  RETURN_IF_ERROR(ledger_.Append(Reserve::kMayUse, [&](v1::LogRecord& record) {
    record.mutable_retention()->mutable_run()->assign(run);
    *record.mutable_retention()->mutable_retention() = policy;
    return absl::OkStatus();
  }));
  return Retain(run);
}

// Outside Ledger::Append, some may have gone meanwhile.
absl::StatusOr<RetentionOutcome> Checkpoints::LookUp(const RetainedRuns::Verdict& verdict) const {
  RetentionOutcome outcome{.kept = verdict.kept};
  for (const std::string& expired : verdict.expired) {
    ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::ParseExact(expired));
    ASSIGN_OR_RETURN(std::optional<v1::Checkpoint> checkpoint, catalog_.Find(name));
    if (checkpoint) outcome.deleted.push_back(*std::move(checkpoint));
  }
  return outcome;
}

absl::StatusOr<RetentionOutcome> Checkpoints::Retain(std::string_view run) {
  std::optional<RetentionOutcome> outcome;
  while (!outcome) {
    RETURN_IF_ERROR(retained_.Prepare(run));
    RETURN_IF_ERROR(ledger_.Append(Reserve::kMayUse, [&](v1::LogRecord& record) {
      const auto verdict = retained_.Judge(run, absl::FromUnixMicros(record.time_us()));
      if (!verdict) return absl::OkStatus();
      ASSIGN_OR_RETURN(outcome, LookUp(*verdict));
      for (const v1::Checkpoint& expired : outcome->deleted) {
        RETURN_IF_ERROR(CheckNotKept(expired));
        record.mutable_deletion()->add_names(expired.name());
      }
      return absl::OkStatus();
    }));
  }
  for (const v1::Checkpoint& deleted : outcome->deleted) {
    Log(Level::kInfo, "deleted by retention", {{"checkpoint", deleted.name()}});
  }
  return *std::move(outcome);
}

// The commit stands whatever happens here, and the next one tries again.
void Checkpoints::RetainAfterCommit(const v1::Checkpoint& committed) {
  if (const auto before = CheckpointName::Parse(committed.rewound_from()); before.ok()) {
    Log(Level::kWarning, "the run's latest went back to a lower step",
        {{"checkpoint", committed.name()}, {"from", before->full()}});
    // Its saver is warned while there is still time to act. But steps that keep falling, as when
    // names end in a loss, must not fill the disk.
    const absl::StatusOr<v1::Checkpoint> higher = catalog_.Get(*before);
    if (higher.ok() && higher->rewound_from().empty()) return;
  }
  const std::string_view run = RunOf(committed.name());
  const absl::StatusOr<v1::Retention> policy = catalog_.RetentionOf(run);
  if (policy.ok() && KeepsEverything(FromProto(*policy))) return;
  if (const absl::Status status = Retain(run).status(); !status.ok()) {
    Log(Level::kError, "retention failed", {{"run", run}, {"error", status}});
  }
}

}  // namespace shardkeep::server
