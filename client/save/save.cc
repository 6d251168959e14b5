// A rank's conversation with the server about one save. upload.cc moves the bytes.
#include <algorithm>
#include <atomic>
#include <map>

#include "client/rpc/convert.h"
#include "client/rpc/features.h"
#include "client/rpc/identity.h"
#include "client/rpc/progress_reporter.h"
#include "client/rpc/retrier.h"
#include "client/rpc/stream.h"
#include "client/save/held_state.h"
#include "client/save/upload.h"
#include "common/features.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep::internal {
namespace {

constexpr std::string_view kSaveMethod = "PlanningService/Save";
// When a save stalls, the server knows which ranks are at fault, so it gets to speak first.
constexpr absl::Duration kGrace = absl::Seconds(2);
// Telling the others is a courtesy, and must not hold up this rank's own error for long.
constexpr absl::Duration kAbandonTimeout = absl::Seconds(5);
constexpr size_t kMaxFailureBytes = 1000;

absl::StatusOr<v1::SaveRequest> MakeJoin(std::string_view name, const SaveOptions& options) {
  RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
  v1::SaveRequest request;
  v1::JoinSave& join = *request.mutable_join();
  RETURN_IF_ERROR(Identify(options.member, "save", name, join.mutable_member()));
  join.mutable_name()->assign(name);
  join.set_request_id(RandomId());
  join.set_timeout_ms(std::max<int64_t>(1, absl::ToInt64Milliseconds(options.call.timeout)));
  return request;
}

absl::Status AddOptions(const SaveOptions& options, v1::JoinSave& join) {
  RETURN_IF_ERROR(ValidateLabels(options.labels));
  if (!options.base.empty()) RETURN_IF_ERROR(CheckpointName::Parse(options.base).status());
  if (!options.parent.empty()) RETURN_IF_ERROR(CheckpointName::ParseExact(options.parent).status());
  join.set_deltas(options.delta);
  join.set_parent(options.parent);
  join.set_original_id(options.content_id);
  join.set_fills_gap(options.fills_gap);
  join.set_overwrite(options.overwrite);
  if (options.step) join.set_step(*options.step);
  join.set_base(options.base);
  join.mutable_labels()->insert(options.labels.begin(), options.labels.end());
  return absl::OkStatus();
}

// Empty if every release can store the entry.
std::string_view FeatureFor(const Entry& entry) {
  if (entry.dtype == DType::kBcomplex32) return kBcomplex32Feature;
  return entry.from_numpy || entry.may_differ ? kNumpyFeature : "";
}

absl::Status CheckFeatures(Connection& connection, std::span<const SaveEntry> state,
                           const SaveOptions& options) {
  for (const SaveEntry& it : state) {
    const std::string_view feature = FeatureFor(it.entry);
    if (feature.empty()) continue;
    RETURN_IF_ERROR(
        RequireFeature(connection, feature, "save " + Quote(it.entry.key), options.call));
  }
  if (!options.delta) return absl::OkStatus();
  return RequireFeature(connection, kDeltasFeature, "send deltas", options.call);
}

absl::Status Abandon(Connection& connection, v1::SaveRequest request, std::string_view why,
                     CallOptions call) {
  if (request.join().member().world_size() == 1) return absl::OkStatus();
  request.mutable_join()->set_failure(Shorten(Printable(why), kMaxFailureBytes));
  call.timeout = std::min(call.timeout, kAbandonTimeout);
  v1::SaveResponse reply;
  const absl::Status status =
      Ask(connection, kSaveMethod, request, &reply, call, [](CallMonitor&) { return true; });
  return GetErrorInfo(status).reason == Reason::kRankFailed ? absl::OkStatus() : status;
}

// What the server last told this process about its attempt, in the role that `join` describes.
std::atomic<uint64_t>& LastAttempt(const Connection& connection, const v1::JoinSave& join) {
  static auto* const mu = new Mutex;
  static auto* const attempts = new std::map<std::string, std::atomic<uint64_t>>;
  v1::JoinSave role;
  role.set_name(fmt::format("{}/{}", connection.options().address, ProjectOf(join.name())));
  *role.mutable_member() = join.member();
  role.mutable_member()->clear_call();
  role.mutable_member()->clear_age_ms();
  const MutexLock lock(*mu);
  return (*attempts)[role.SerializeAsString()];
}

class SaveCall {
 public:
  SaveCall(Connection& connection, const v1::SaveRequest& join, const HeldState& state,
           const SaveOptions& options, KeptPieces* kept)
      : join_(join),
        state_(state),
        monitor_(connection, options.call, PartyOf(join.join().member(), "save"), kGrace),
        upload_(state, monitor_, options.compress, kept) {}

  absl::StatusOr<SaveResult> Run() {
    Retrier retrier(monitor_);
    RETURN_IF_ERROR(retrier.Run([&] {
      Stream session(monitor_, Purpose::kControl, kSaveMethod);
      absl::Status status = Converse(session);
      if (!status.ok() && !retrier.WorthRetrying(status)) {
        v1::SaveRequest failure;
        failure.set_failure(Shorten(Printable(Message(status)), kMaxFailureBytes));
        session.Farewell(failure);
      }
      return status;
    }));
    result_.sent_bytes = upload_.sent_bytes();
    result_.reused_bytes = upload_.ReusedBytes();
    return std::move(result_);
  }

 private:
  absl::Status Converse(Stream& session) {
    monitor_.Rewind();
    std::atomic<uint64_t>& attempt = LastAttempt(monitor_.connection(), join_.join());
    join_.mutable_join()->set_attempt(attempt);
    RETURN_IF_ERROR(session.Send(Encode(join_), monitor_.tick()));
    v1::AssignmentPage assignment;
    for (v1::SaveResponse reply; !reply.has_committed();) {
      RETURN_IF_ERROR(session.Receive(&reply, monitor_.tick()));
      monitor_.Alive();
      if (reply.has_send_plan()) RETURN_IF_ERROR(SendPlan(session));
      if (reply.has_assignment()) Append(reply.assignment(), assignment);
      if (assignment.last()) {
        attempt = assignment.attempt();
        RETURN_IF_ERROR(Fulfil(session, std::exchange(assignment, {})));
      }
      if (reply.has_committed()) {
        const v1::Committed& committed = reply.committed();
        result_.checkpoint = InfoFromProto(committed.checkpoint());
        result_.differing_keys = {committed.differing_keys().begin(),
                                  committed.differing_keys().end()};
      }
    }
    return absl::OkStatus();
  }

  // Merging appends lists, but would replace the digests.
  static void Append(const v1::AssignmentPage& page, v1::AssignmentPage& whole) {
    std::string digests = std::move(*whole.mutable_known_digests()) + page.known_digests();
    whole.MergeFrom(page);
    whole.set_known_digests(std::move(digests));
  }

  absl::Status SendPlan(Stream& session) {
    result_.plan_cached = false;
    v1::SaveRequest request;
    v1::PlanPage& page = *request.mutable_plan();
    size_t page_bytes = 0;
    const auto added = [&](size_t bytes) {
      page_bytes += bytes + 4;
      if (page_bytes < kPageBytes / 2) return absl::OkStatus();
      absl::Status sent = Send(session, request);
      page.Clear();
      page_bytes = 0;
      return sent;
    };
    for (const Entry& entry : *state_.plan().entries) {
      v1::Entry& out = *page.add_entries();
      ToProto(entry, &out);
      RETURN_IF_ERROR(added(out.ByteSizeLong()));
    }
    for (const EntryBox shard : state_.plan().shards.All()) {
      v1::PlanShard& out = *page.add_shards();
      out.set_entry(shard.entry);
      ToProto(shard.box, out.mutable_box());
      RETURN_IF_ERROR(added(out.ByteSizeLong()));
    }
    page.set_last(true);
    return Send(session, request);
  }

  absl::Status Fulfil(Stream& session, const v1::AssignmentPage& assignment) {
    ProgressReporter<v1::SaveRequest> reporter(session, monitor_);
    RETURN_IF_ERROR(upload_.Fulfil(assignment, [&] { return reporter(); }));
    return upload_.Report(assignment,
                          [&](const v1::SaveRequest& page) { return Send(session, page); });
  }

  absl::Status Send(Stream& session, const v1::SaveRequest& request) {
    RETURN_IF_ERROR(session.Send(Encode(request), monitor_.tick()));
    monitor_.Alive();
    return absl::OkStatus();
  }

  v1::SaveRequest join_;
  const HeldState& state_;
  CallMonitor monitor_;
  Upload upload_;
  SaveResult result_{.plan_cached = true};
};

}  // namespace
}  // namespace shardkeep::internal

namespace shardkeep {

absl::StatusOr<SaveResult> Client::Save(std::string_view name, std::span<const SaveEntry> state,
                                        const SaveOptions& options) const {
  ASSIGN_OR_RETURN(v1::SaveRequest request, internal::MakeJoin(name, options));
  v1::JoinSave& join = *request.mutable_join();
  const absl::StatusOr<internal::HeldState> held = internal::HeldState::Describe(state);
  absl::Status valid = held.ok() ? internal::AddOptions(options, join) : held.status();
  if (valid.ok()) valid = internal::CheckFeatures(*connection_, state, options);
  if (!valid.ok()) {
    internal::Abandon(*connection_, request, Message(valid), options.call).IgnoreError();
    return Annotate(valid, name);
  }
  join.mutable_plan_fingerprint()->assign(
      DigestPlan(held->plan(), options.member.rank, options.member.world_size)
          .fingerprint.encoded());
  if (!options.delta)
    return internal::SaveCall(*connection_, request, *held, options, nullptr).Run();

  const internal::KeptCopies::Saver saver{std::string(RunOf(name)), options.member.group,
                                          options.member.rank};
  internal::KeptPieces kept = connection_->kept_copies().Take(saver, join.plan_fingerprint());
  absl::StatusOr<SaveResult> result =
      internal::SaveCall(*connection_, request, *held, options, &kept).Run();
  connection_->kept_copies().Put(saver, join.plan_fingerprint(), std::move(kept));
  return result;
}

absl::Status Client::AbandonSave(std::string_view name, std::string_view why,
                                 const SaveOptions& options) const {
  ASSIGN_OR_RETURN(v1::SaveRequest request, internal::MakeJoin(name, options));
  return internal::Abandon(*connection_, std::move(request), why, options.call);
}

}  // namespace shardkeep
