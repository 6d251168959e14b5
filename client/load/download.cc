#include "client/load/download.h"

#include <algorithm>

#include "client/load/lent_packs.h"
#include "client/load/read_turn.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/piece_read.h"

namespace shardkeep::internal {
namespace {

constexpr size_t kBatchesPerThread = 2;

absl::Status UnfitReply(std::string_view checkpoint) {
  return Error({Reason::kDamagedInTransit}, "{}: a reply does not fit its request", checkpoint);
}

// A whole piece's digest is in the plan too, and so comes from the saver itself.
bool Describes(const v1::PieceHeader& sent, const PieceForm& form, const PlannedRead& read) {
  return form.decoded_bytes == read.LengthBytes() &&
         (read.read->has_region() || sent.digest() == read.read->piece().digest());
}

// Both fill `out`, and return whether the piece matches its digest.
absl::StatusOr<bool> ReceiveInPlace(const PieceForm& form, PayloadReader& payload, MutableBytes out,
                                    Hasher& hasher) {
  RETURN_IF_ERROR(payload.CopyTo(out, &hasher));
  return hasher.Finish() == form.digest;
}

// Nothing is read back from `out`, so it does not matter who else writes there.
absl::StatusOr<bool> ReceiveApart(const PieceForm& form, PayloadReader& payload, MutableBytes out) {
  const std::array buffers = {TakeFrameBuffer(), TakeFrameBuffer()};
  const MutableBytes stored(buffers[0].get(), form.length_bytes);
  const MutableBytes elements(buffers[form.codec == Codec::kNone ? 0 : 1].get(), out.size());
  RETURN_IF_ERROR(payload.CopyTo(stored));
  if (!DecodePiece(form, stored, elements).ok()) return false;
  CopyBytes(elements, out.data());
  return true;
}

}  // namespace

absl::Status Download::Fetch(ReadPlan& plan, absl::FunctionRef<absl::Status()> supervise) {
  {
    const MutexLock lock(mu_);
    for (std::string& pack : std::exchange(missed_now_, {})) missed_before_.insert(std::move(pack));
  }
  while (!plan.is_whole() && !plan.is_streamed()) {
    RETURN_IF_ERROR(plan.ReceivePage(monitor_.tick()));
  }
  const bool may_borrow =
      plan.data_servers() == std::vector<std::string>{""} && monitor_.connection().may_share_host();
  if (may_borrow) RETURN_IF_ERROR(Run(plan, /*tries_lent_packs=*/true, supervise));
  do {
    RETURN_IF_ERROR(Run(plan, /*tries_lent_packs=*/false, supervise));
  } while (has_misfits_.exchange(false));
  return absl::OkStatus();
}

absl::Status Download::Run(ReadPlan& plan, bool tries_lent_packs,
                           absl::FunctionRef<absl::Status()> supervise) {
  Pass pass{BatchQueue(monitor_.connection().Usable(plan.data_servers())), plan.direct(),
            !is_careful_, tries_lent_packs};
  QueueNewReads(plan, pass);
  pass.threads = monitor_.connection().options().streams;
  if (plan.is_whole()) {
    if (pass.queue.size() == 0) return absl::OkStatus();
    pass.threads = std::clamp<int64_t>(pass.queue.size() / kBatchesPerThread, 1, pass.threads);
  }
  const auto plan_the_rest = [&](const Tick& crew_tick) {
    const Tick both = [&] {
      RETURN_IF_ERROR(crew_tick());
      return monitor_.tick()();
    };
    while (!plan.is_whole()) {
      RETURN_IF_ERROR(plan.ReceivePage(both));
      QueueNewReads(plan, pass);
    }
    return absl::OkStatus();
  };
  return monitor_.RunThreads(
      pass.threads, [&](const Tick& tick) { return Work(pass, tick); }, supervise, plan_the_rest);
}

void Download::QueueNewReads(const ReadPlan& plan, Pass& pass) {
  const size_t count = plan.reads().size();
  if (arrivals_.size() < count) arrivals_.resize(count);
  std::vector<PendingRead> pending;
  for (size_t i = std::exchange(pass.queued_reads, count); i < count; ++i) {
    const PlannedRead& read = plan.reads()[i];
    const size_t hash = absl::HashOf(read.target, read.region.offsets, read.region.sizes);
    if (arrivals_[i].read != hash) arrivals_[i] = {hash};
    if (!arrivals_[i].arrived) pending.push_back({&read, &arrivals_[i].arrived});
  }
  pass.queue.Add(std::move(pending));
  if (plan.is_whole()) pass.queue.Close();
}

// Each thread starts at another server, and goes on to help with the rest.
absl::Status Download::Work(Pass& pass, const Tick& tick) {
  if (pass.tries_lent_packs) RETURN_IF_ERROR(ReadLentPacks(pass, tick));
  for (const size_t start = pass.next_start++;;) {
    ASSIGN_OR_RETURN(const std::optional<size_t> server, pass.queue.AwaitWork(start, tick));
    if (!server) return absl::OkStatus();
    RETURN_IF_ERROR(ReceiveOnOneStream(pass, *server, tick));
  }
}

// What it claims and cannot read is left for the next pass.
absl::Status Download::ReadLentPacks(Pass& pass, const Tick& tick) {
  LentPacks packs(ProjectOf(checkpoint_), monitor_, tick);
  while (monitor_.connection().may_share_host()) {
    ASSIGN_OR_RETURN(const std::optional<size_t> server, pass.queue.AwaitWork(0, tick));
    if (!server) break;
    for (const Batch* batch : pass.queue.ClaimRun(*server, pass.threads)) {
      RETURN_IF_ERROR(tick());
      int64_t bytes = 0;
      for (const auto& [planned, arrived] : batch->reads) {
        if (!monitor_.connection().may_share_host()) break;
        if (planned->read->has_held()) continue;
        ASSIGN_OR_RETURN(*arrived, packs.Fill(*planned));
        bytes += *arrived ? planned->LengthBytes() : 0;
      }
      received_bytes_ += bytes;
      monitor_.Progress(bytes);
    }
  }
  return absl::OkStatus();
}

absl::Status Download::ReceiveOnOneStream(Pass& pass, size_t server, const Tick& tick) {
  ReadTurn turn(pass.queue, {ProjectOf(checkpoint_), server, pass.threads, pass.unchecked});
  if (!turn.TopUp()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::unique_ptr<PieceStream> stream,
                   OpenPieceStream(monitor_, "DataService/Read",
                                   {pass.queue.servers()[server], pass.direct}, tick));
  do {
    RETURN_IF_ERROR(tick());
    RETURN_IF_ERROR(turn.Ask(*stream, tick));
    ASSIGN_OR_RETURN(const Inbound frame, stream->Receive(tick));
    v1::ReadResponse reply;
    ASSIGN_OR_RETURN(PayloadReader payload, Decode(frame, &reply));
    RETURN_IF_ERROR(Take(pass, turn.next(), reply, payload));
    turn.NoteReply(reply.others_waiting());
  } while (turn.TopUp());
  stream->Done();
  return absl::OkStatus();
}

absl::Status Download::Take(const Pass& pass, const Batch& batch, const v1::ReadResponse& reply,
                            PayloadReader& payload) {
  if (reply.results_size() != std::ssize(batch.reads)) {
    return UnfitReply(checkpoint_);
  }
  Hasher hasher;
  int64_t bytes = 0;
  for (int i = 0; i < reply.results_size(); ++i) {
    const auto& [planned, arrived] = batch.reads[i];
    const v1::ReadResult& result = reply.results(i);
    if (result.outcome() != v1::READ_OUTCOME_OK) return Refusal(*planned, result.outcome());
    if (result.delta_bytes() > 0) {
      ASSIGN_OR_RETURN(*arrived, Patch(*planned, result, payload));
      received_bytes_ += result.delta_bytes();
    } else {
      RETURN_IF_ERROR(Place(pass, *planned, result.sent(), payload, hasher));
      *arrived = true;
      received_bytes_ += result.sent().length_bytes();
    }
    bytes += *arrived ? planned->LengthBytes() : 0;
  }
  monitor_.Progress(bytes);
  monitor_.Gain();
  return absl::OkStatus();
}

absl::Status Download::Place(const Pass& pass, const PlannedRead& read, const v1::PieceHeader& sent,
                             PayloadReader& payload, Hasher& hasher) {
  const auto damaged = [&] {
    is_careful_ = true;
    if (pass.unchecked) return absl::UnavailableError("a piece failed its digest");
    return Error({Reason::kDamagedInTransit, {read.target->key}},
                 "{}: {} was damaged on its way here", checkpoint_, Quote(read.target->key));
  };
  const absl::StatusOr<PieceForm> form = FromProto(sent);
  if (!form.ok() || !Describes(sent, *form, read) || payload.remaining() < form->length_bytes) {
    return damaged();
  }
  return read.Fill(monitor_, [&](MutableBytes out) {
    ASSIGN_OR_RETURN(const bool sound, pass.unchecked && form->codec == Codec::kNone
                                           ? ReceiveInPlace(*form, payload, out, hasher)
                                           : ReceiveApart(*form, payload, out));
    return sound ? absl::OkStatus() : damaged();
  });
}

// Whatever keeps a delta from giving its digest, the next pass asks for the elements themselves.
absl::StatusOr<bool> Download::Patch(const PlannedRead& read, const v1::ReadResult& result,
                                     PayloadReader& payload) {
  if (!read.read->has_held() || result.delta_bytes() > read.LengthBytes() ||
      result.delta_bytes() > payload.remaining()) {
    return UnfitReply(checkpoint_);
  }
  const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
  const MutableBytes encoded(buffer.get(), result.delta_bytes());
  RETURN_IF_ERROR(payload.CopyTo(encoded));
  const absl::StatusOr<PieceForm> form = FromProto(result.sent());
  const std::optional<Delta> delta = Delta::Decode(encoded, read.LengthBytes());
  if (delta && form.ok() && Describes(result.sent(), *form, read)) {
    ASSIGN_OR_RETURN(const bool fits, read.Patch(monitor_, *delta, form->digest));
    if (fits) return true;
  }
  read.read->clear_held();
  has_misfits_ = true;
  return false;
}

absl::Status Download::Refusal(const PlannedRead& read, v1::ReadOutcome outcome) {
  const bool missing = outcome == v1::READ_OUTCOME_MISSING;
  if (missing && !missed_before_.contains(read.read->pack_id())) {
    const MutexLock lock(mu_);
    missed_now_.push_back(read.read->pack_id());
    return absl::UnavailableError("a pack has moved");
  }
  return Error({Reason::kDamaged, {read.target->key}},
               "{}: {} {}; 'shardkeep verify' lists what is affected", checkpoint_,
               Quote(read.target->key),
               missing ? "is in a pack that is gone" : "fails its checksum");
}

}  // namespace shardkeep::internal
