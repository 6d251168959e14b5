#include "client/download.h"

#include <algorithm>
#include <deque>

#include "client/stream.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/strided.h"
#include "common/text.h"
#include "proto/convert.h"

namespace shardkeep {
namespace {

// The server checks whole pieces to send parts of them. This bounds that work for one reply.
constexpr int64_t kBatchStoredBytes = 16 * kMiB;
constexpr size_t kBatchesInFlight = 3;
constexpr int64_t kBatchesPerThread = 2;
// After so many a stream gives up its turn, in case the server is busy.
constexpr int kBatchesPerStream = 128;
// Small enough to stay in the CPU's cache between being hashed and being copied.
constexpr size_t kChunkBytes = 64 * kKiB;

Digest CopyAndDigest(SliceReader& payload, MutableBytes out) {
  if (out.size() <= kChunkBytes) {
    std::array<std::byte, kChunkBytes> chunk;
    const MutableBytes bytes = std::span(chunk).first(out.size());
    payload.CopyTo(bytes);
    std::ranges::copy(bytes, out.data());
    return Digest::Of(bytes);
  }
  // Never from `out`: targets may share memory, and another thread may be filling it.
  Hasher hasher;
  for (std::byte* next = out.data(); next != std::to_address(out.end());) {
    payload.Consume(std::min<size_t>(kChunkBytes, std::to_address(out.end()) - next),
                    [&](Bytes part) {
                      hasher.Add(part);
                      next = std::ranges::copy(part, next).out;
                    });
  }
  return hasher.Finish();
}

}  // namespace

absl::Status Download::Fetch(std::span<const PlannedRead> reads,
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
  const std::vector<Batch> batches = MakeBatches();
  if (batches.empty()) return absl::OkStatus();
  std::atomic<size_t> next = 0;
  const auto work = [&](const Tick& tick) {
    while (next < batches.size()) RETURN_IF_ERROR(FetchOnOneStream(batches, next, tick));
    return absl::OkStatus();
  };
  const int threads = std::clamp<int64_t>(std::ssize(batches) / kBatchesPerThread, 1,
                                          watch_.connection().options().streams);
  return watch_.RunThreads(threads, work, supervise);
}

std::vector<Download::Batch> Download::MakeBatches() const {
  std::vector<Batch> batches;
  int64_t wanted_bytes = 0;
  int64_t stored_bytes = 0;
  for (uint32_t i = 0; i < reads_.size(); ++i) {
    if (arrived_[i] != 0) continue;
    if (batches.empty() || wanted_bytes + reads_[i].LengthBytes() > kPieceBytes ||
        stored_bytes >= kBatchStoredBytes || std::ssize(batches.back()) == kMaxFramePieces) {
      batches.emplace_back();
      wanted_bytes = stored_bytes = 0;
    }
    batches.back().push_back(i);
    wanted_bytes += reads_[i].LengthBytes();
    stored_bytes += reads_[i].read->piece().length_bytes();
  }
  return batches;
}

absl::Status Download::FetchOnOneStream(std::span<const Batch> batches, std::atomic<size_t>& next,
                                        const Tick& tick) {
  Stream stream(watch_.connection(), Lane::kData, "DataService/Read");
  std::deque<const Batch*> in_flight;
  for (int asked = 0;; in_flight.pop_front()) {
    for (; in_flight.size() < kBatchesInFlight && asked < kBatchesPerStream; ++asked) {
      const size_t taken = next++;
      if (taken >= batches.size()) break;
      v1::ReadRequest request;
      request.mutable_project()->assign(ProjectOf(checkpoint_));
      auto& listed = *request.mutable_reads();
      for (const uint32_t i : batches[taken]) listed.UnsafeArenaAddAllocated(reads_[i].read);
      const Outbound frame = Encode(request);
      listed.UnsafeArenaExtractSubrange(0, listed.size(), nullptr);  // They were only lent.
      RETURN_IF_ERROR(stream.Send(frame, tick));
      in_flight.push_back(&batches[taken]);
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
  }
  received_bytes_ += bytes;
  watch_.Progress(bytes);
  return absl::OkStatus();
}

absl::Status Download::Place(const PlannedRead& read, const v1::PieceHeader& sent,
                             SliceReader& payload) {
  RETURN_IF_ERROR(ValidateCodec(sent.codec()));
  const LoadTarget& target = *read.target;
  const auto damaged = [&] {
    return Error({Reason::kDamagedInTransit, {target.key}}, "{}: {} was damaged on its way here",
                 checkpoint_, Quote(target.key));
  };
  const size_t length_bytes = read.LengthBytes();
  if (sent.length_bytes() != length_bytes || payload.remaining() < length_bytes) return damaged();

  const Strides strides(target.box.sizes, ElementBytes(target.dtype), target.strides_bytes);
  auto* const tensor = static_cast<std::byte*>(target.data);
  const std::optional<int64_t> dense =
      target.deliver ? std::nullopt : strides.DenseOffset(read.region);
  const std::shared_ptr<std::byte[]> scratch = dense ? nullptr : TakeFrameBuffer();
  const MutableBytes bytes(dense ? tensor + *dense : scratch.get(), length_bytes);

  // For a whole piece the digest comes from the plan, and so from the saver itself.
  const std::string& expected =
      read.read->has_region() ? sent.digest() : read.read->piece().digest();
  if (CopyAndDigest(payload, bytes).encoded() != expected) return damaged();
  if (target.deliver) return watch_.Fatal(target.deliver(read.region, bytes));
  if (!dense) strides.Scatter(bytes.data(), read.region, tensor);
  return absl::OkStatus();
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

}  // namespace shardkeep
