#include "client/load/read_turn.h"

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// gRPC takes in every reply as soon as it can, so each unanswered request costs memory.
constexpr size_t kGrpcInFlight = 3;
constexpr size_t kDirectInFlight = 8;
// How far ahead a stream knows its reads, so that the server can fetch them from a bucket in time.
constexpr int64_t kAheadBytes = 32 * kMiB;
constexpr int kAheadPacks = 32;
// Until its first reply a stream may be in the server's queue, where its claims wait while the
// rank's other streams move on. With more, ranks drift too far apart to share the server's caches.
constexpr int64_t kFirstAheadBytes = 16 * kMiB;
// An older server does not say when others are waiting.
constexpr int kLongestTurn = 128;
// Reads that are closer together than this are listed as one range.
constexpr uint64_t kNearBytes = 1 * kMiB;

}  // namespace

bool ReadTurn::TopUp() {
  const size_t share = queue_.size() / terms_.threads + 1;
  const int64_t ahead_bytes = replies_ == 0 ? kFirstAheadBytes : kAheadBytes;
  while (!is_ending_ && claimed_bytes_ < ahead_bytes && claimed_packs_ < kAheadPacks &&
         claimed_.size() < share) {
    const std::vector<const Batch*> run = queue_.ClaimRun(terms_.server, terms_.threads);
    if (run.empty()) break;
    for (const Batch* batch : run) {
      claimed_.push_back(batch);
      claimed_bytes_ += batch->stored_bytes;
      claimed_packs_ += batch->packs;
    }
  }
  return !claimed_.empty();
}

void ReadTurn::ListUpcoming(v1::ReadRequest& request) {
  v1::PackRange* range = nullptr;
  for (; listed_ < claimed_.size(); ++listed_) {
    for (const PendingRead& pending : claimed_[listed_]->reads) {
      const v1::PieceRead& read = *pending.planned->read;
      const bool extends =
          range != nullptr && range->pack_id() == read.pack_id() &&
          read.offset_bytes() - range->offset_bytes() <= range->length_bytes() + kNearBytes;
      if (!extends) {
        if (request.upcoming_size() == kMaxFramePieces) return;
        range = request.add_upcoming();
        range->set_pack_id(read.pack_id());
        range->set_offset_bytes(read.offset_bytes());
      }
      range->set_length_bytes(read.offset_bytes() + read.piece().length_bytes() -
                              range->offset_bytes());
    }
  }
}

absl::Status ReadTurn::Ask(PieceStream& stream, const Tick& tick) {
  const size_t most = stream.is_direct() ? kDirectInFlight : kGrpcInFlight;
  for (; asked_ < std::min(most, claimed_.size()); ++asked_) {
    v1::ReadRequest request;
    request.mutable_project()->assign(terms_.project);
    request.add_accepted_codecs(v1::CODEC_SPLIT_ZSTD);
    request.set_unchecked(terms_.unchecked);
    ListUpcoming(request);
    auto& listed = *request.mutable_reads();
    for (const PendingRead& pending : claimed_[asked_]->reads) {
      listed.UnsafeArenaAddAllocated(pending.planned->read);
    }
    Outbound frame = Encode(request);
    listed.UnsafeArenaExtractSubrange(0, listed.size(), nullptr);  // They were only lent.
    RETURN_IF_ERROR(stream.Send(std::move(frame), tick, /*last=*/false));
  }
  return absl::OkStatus();
}

// Short turns at a busy server also keep ranks that want the same pieces close together.
void ReadTurn::NoteReply(bool others_waiting) {
  claimed_bytes_ -= next().stored_bytes;
  claimed_packs_ -= next().packs;
  claimed_.pop_front();
  --asked_;
  if (listed_ > 0) --listed_;
  is_ending_ |= others_waiting || ++replies_ == kLongestTurn;
}

}  // namespace shardkeep::internal
