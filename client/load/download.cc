#include "client/load/download.h"

#include <algorithm>
#include <deque>

#include "client/load/lent_packs.h"
#include "client/rpc/stream.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/piece_read.h"
#include "transport/routing.h"

namespace shardkeep::internal {
namespace {

// The server checks whole pieces to send parts of them. This bounds that work for one reply.
constexpr int64_t kBatchStoredBytes = 16 * kMiB;
constexpr size_t kBatchesInFlight = 3;
constexpr int64_t kBatchesPerThread = 2;
constexpr size_t kLongestRun = 16;
// After so many a stream gives up its turn, in case the server is busy.
constexpr int kBatchesPerStream = 128;
// Small enough to stay in the CPU's cache between being hashed and being copied.
constexpr size_t kChunkBytes = 64 * kKiB;

Digest CopyAndDigest(SliceReader& payload, MutableBytes out) {
  if (out.size() <= kChunkBytes) {
    std::array<std::byte, kChunkBytes> chunk;
    const MutableBytes bytes = std::span(chunk).first(out.size());
    payload.CopyTo(bytes);
    CopyBytes(bytes, out.data());
    return Digest::Of(bytes);
  }
  // Never from `out`: targets may share memory, and another thread may be filling it.
  Hasher hasher;
  for (std::byte* next = out.data(); next != std::to_address(out.end());) {
    payload.Consume(std::min<size_t>(kChunkBytes, std::to_address(out.end()) - next),
                    [&](Bytes part) {
                      hasher.Add(part);
                      next = CopyBytes(part, next);
                    });
  }
  return hasher.Finish();
}

bool DecodeInto(const PieceForm& form, SliceReader& payload, MutableBytes out) {
  const std::array buffers = {TakeFrameBuffer(), TakeFrameBuffer()};
  const MutableBytes stored(buffers[0].get(), form.length_bytes);
  const MutableBytes elements(buffers[1].get(), out.size());
  payload.CopyTo(stored);
  if (!DecodePiece(form, stored, elements).ok()) return false;
  CopyBytes(elements, out.data());
  return true;
}

}  // namespace

absl::Status Download::Fetch(std::span<const PlannedRead> reads,
                             const std::vector<std::string>& data_servers,
                             absl::FunctionRef<absl::Status()> supervise) {
  if (!arrived_.empty() && arrived_.size() != reads.size()) {
    return absl::InternalError("the server planned one load in two ways");
  }
  reads_ = reads;
  arrived_.resize(reads.size());
  {
    const MutexLock lock(mu_);
    for (std::string& pack : std::exchange(missed_now_, {})) missed_before_.insert(std::move(pack));
  }
  const std::vector<std::string> servers = monitor_.connection().Usable(data_servers);
  if (servers.size() == 1 && servers.front().empty() && monitor_.connection().may_share_host()) {
    RETURN_IF_ERROR(Share(servers, std::bind_front(&Download::ReadLentPacks, this), supervise));
  }
  return Share(servers, std::bind_front(&Download::Receive, this), supervise);
}

std::vector<Download::Queue> Download::MakeQueues(const std::vector<std::string>& servers) const {
  Batch left;
  for (uint32_t i = 0; i < reads_.size(); ++i) {
    if (arrived_[i] == 0) left.push_back(i);
  }
  std::ranges::stable_sort(left, {}, [&](uint32_t i) {
    return std::pair<std::string_view, uint64_t>(reads_[i].read->pack_id(),
                                                 reads_[i].read->offset_bytes());
  });
  std::vector<Queue> queues(servers.size());
  for (size_t i = 0; i < servers.size(); ++i) queues[i].server = servers[i];
  std::string_view pack_id;
  std::vector<Batch>* batches = nullptr;
  int64_t wanted_bytes = 0;
  int64_t stored_bytes = 0;
  for (const uint32_t i : left) {
    const std::vector<Batch>* last = batches;
    if (batches == nullptr || reads_[i].read->pack_id() != pack_id) {
      pack_id = reads_[i].read->pack_id();
      batches = &queues[ServerFor(pack_id, servers)].batches;
    }
    if (batches != last || wanted_bytes + reads_[i].LengthBytes() > kPieceBytes ||
        stored_bytes >= kBatchStoredBytes || std::ssize(batches->back()) == kMaxFramePieces) {
      batches->emplace_back();
      wanted_bytes = stored_bytes = 0;
    }
    batches->back().push_back(i);
    wanted_bytes += reads_[i].LengthBytes();
    stored_bytes += reads_[i].read->piece().length_bytes();
  }
  return queues;
}

absl::Status Download::Share(const std::vector<std::string>& servers, Work work,
                             absl::FunctionRef<absl::Status()> supervise) {
  std::vector<Queue> queues = MakeQueues(servers);
  int64_t batches = 0;
  for (const Queue& queue : queues) batches += std::ssize(queue.batches);
  if (batches == 0) return absl::OkStatus();
  const int threads =
      std::clamp<int64_t>(batches / kBatchesPerThread, 1, monitor_.connection().options().streams);
  // Each thread starts at another server, and goes on to help with the rest.
  std::atomic<size_t> next_start = RandomId() % queues.size();
  const auto one_thread = [&](const Tick& tick) {
    for (size_t start = next_start++, i = 0; i < queues.size(); ++i) {
      Queue& queue = queues[(start + i) % queues.size()];
      const size_t run = std::clamp<size_t>(queue.batches.size() / threads / 4, 1, kLongestRun);
      size_t at = 0;
      const auto next = [&]() -> const Batch* {
        if (at % run == 0) at = queue.unclaimed.fetch_add(run);
        return at < queue.batches.size() ? &queue.batches[at++] : nullptr;
      };
      RETURN_IF_ERROR(work(queue.server, next, tick));
    }
    return absl::OkStatus();
  };
  return monitor_.RunThreads(threads, one_thread, supervise);
}

absl::Status Download::ReadLentPacks(const std::string&, NextBatch next, const Tick& tick) {
  LentPacks packs(ProjectOf(checkpoint_), monitor_, tick);
  for (const Batch* batch = next(); batch != nullptr; batch = next()) {
    RETURN_IF_ERROR(tick());
    int64_t bytes = 0;
    for (const uint32_t i : *batch) {
      if (!monitor_.connection().may_share_host()) break;
      ASSIGN_OR_RETURN(arrived_[i], packs.Fill(reads_[i]));
      bytes += arrived_[i] * reads_[i].LengthBytes();
    }
    received_bytes_ += bytes;
    monitor_.Progress(bytes);
  }
  return absl::OkStatus();
}

absl::Status Download::Receive(const std::string& server, NextBatch next, const Tick& tick) {
  while (const Batch* first = next())
    RETURN_IF_ERROR(ReceiveOnOneStream(server, first, next, tick));
  return absl::OkStatus();
}

absl::Status Download::ReceiveOnOneStream(const std::string& server, const Batch* first,
                                          NextBatch next, const Tick& tick) {
  Stream stream(monitor_, Purpose::kData, "DataService/Read", server);
  std::deque<const Batch*> in_flight;
  for (int asked = 0;; in_flight.pop_front()) {
    for (; in_flight.size() < kBatchesInFlight && asked < kBatchesPerStream; ++asked) {
      const Batch* batch = asked == 0 ? first : next();
      if (batch == nullptr) break;
      v1::ReadRequest request;
      request.mutable_project()->assign(ProjectOf(checkpoint_));
      request.add_accepted_codecs(v1::CODEC_SPLIT_ZSTD);
      auto& listed = *request.mutable_reads();
      for (const uint32_t i : *batch) listed.UnsafeArenaAddAllocated(reads_[i].read);
      Outbound frame = Encode(request);
      listed.UnsafeArenaExtractSubrange(0, listed.size(), nullptr);  // They were only lent.
      RETURN_IF_ERROR(stream.Send(std::move(frame), tick));
      in_flight.push_back(batch);
    }
    if (in_flight.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(tick());
    ASSIGN_OR_RETURN(const Inbound frame, stream.Receive(tick));
    RETURN_IF_ERROR(Take(*in_flight.front(), frame));
  }
}

absl::Status Download::Take(const Batch& batch, const Inbound& frame) {
  v1::ReadResponse reply;
  ASSIGN_OR_RETURN(SliceReader payload, Decode(frame, &reply));
  if (reply.results_size() != std::ssize(batch)) {
    return Error({Reason::kDamagedInTransit}, "{}: a reply does not fit its request", checkpoint_);
  }
  int64_t bytes = 0;
  for (int i = 0; i < reply.results_size(); ++i) {
    const PlannedRead& read = reads_[batch[i]];
    const v1::ReadResult& result = reply.results(i);
    if (result.outcome() != v1::READ_OUTCOME_OK) return Refusal(read, result.outcome());
    RETURN_IF_ERROR(Place(read, result.sent(), payload));
    arrived_[batch[i]] = 1;
    bytes += read.LengthBytes();
    received_bytes_ += result.sent().length_bytes();
  }
  monitor_.Progress(bytes);
  monitor_.Gain();
  return absl::OkStatus();
}

absl::Status Download::Place(const PlannedRead& read, const v1::PieceHeader& sent,
                             SliceReader& payload) {
  const auto damaged = [&] {
    return Error({Reason::kDamagedInTransit, {read.target->key}},
                 "{}: {} was damaged on its way here", checkpoint_, Quote(read.target->key));
  };
  const absl::StatusOr<PieceForm> form = FromProto(sent);
  // A whole piece's digest is in the plan too, and so comes from the saver itself.
  if (!form.ok() || form->decoded_bytes != read.LengthBytes() ||
      payload.remaining() < form->length_bytes ||
      (!read.read->has_region() && sent.digest() != read.read->piece().digest())) {
    return damaged();
  }
  return read.Fill(monitor_, [&](MutableBytes out) {
    const bool sound = form->codec == Codec::kNone ? CopyAndDigest(payload, out) == form->digest
                                                   : DecodeInto(*form, payload, out);
    return sound ? absl::OkStatus() : damaged();
  });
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
