// Each thread takes the next frame, hashes its pieces, and sends those that changed on a stream of
// its own. Large dense pieces go from the caller's memory straight to the socket.
#include "client/upload.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "client/stream.h"
#include "common/limits.h"
#include "common/status.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep {
namespace {

// Bounds what a broken connection costs, and how long a stream keeps its turn at a busy server.
constexpr int64_t kPackBytes = 128 * kMiB;
// Below this, copying costs less than a slice of its own.
constexpr int64_t kBorrowBytes = 32 * kKiB;
constexpr int64_t kFramesPerThread = 2;
constexpr int kReportPageItems = 16'384;

absl::Status Nonsense() { return absl::InternalError("the server's assignment makes no sense"); }

}  // namespace

// One thread's packs, one after another.
class Upload::PackSender {
 public:
  PackSender(Connection& connection, const v1::WriteTicket& ticket, const Tick& tick)
      : connection_(connection), ticket_(ticket), tick_(tick) {}

  absl::Status Send(const Outbound& frame, std::span<Piece* const> pieces) {
    if (!stream_) RETURN_IF_ERROR(Open());
    RETURN_IF_ERROR(stream_->Send(frame, tick_));
    for (Piece* piece : pieces) {
      piece->slot = unsealed_.size();
      unsealed_.push_back(piece);
      unsealed_bytes_ += piece->length_bytes;
    }
    const bool full =
        unsealed_bytes_ >= kPackBytes || std::ssize(unsealed_) > kMaxPackPieces - kMaxFramePieces;
    return full ? Seal() : absl::OkStatus();
  }

  absl::Status Seal() {
    if (!stream_) return absl::OkStatus();
    v1::WriteRequest request;
    request.set_seal(true);
    v1::WriteResponse reply;
    RETURN_IF_ERROR(stream_->Send(Encode(request), tick_, /*last=*/true));
    RETURN_IF_ERROR(stream_->Receive(&reply, tick_));
    if (reply.pack_id().empty()) return absl::InternalError("the server did not seal a pack");
    const auto pack_id = std::make_shared<const std::string>(reply.pack_id());
    for (Piece* piece : std::exchange(unsealed_, {})) piece->pack_id = pack_id;
    unsealed_bytes_ = 0;
    stream_.reset();
    return absl::OkStatus();
  }

 private:
  absl::Status Open() {
    stream_.emplace(connection_, Lane::kData, "DataService/Write");
    v1::WriteRequest request;
    *request.mutable_start() = ticket_;
    v1::WriteResponse ready;
    RETURN_IF_ERROR(stream_->Send(Encode(request), tick_));
    return stream_->Receive(&ready, tick_);
  }

  Connection& connection_;
  const v1::WriteTicket& ticket_;
  const Tick& tick_;
  std::optional<Stream> stream_;
  std::vector<Piece*> unsealed_;
  int64_t unsealed_bytes_ = 0;
};

absl::StatusOr<std::vector<std::vector<Upload::Piece*>>> Upload::Prepare(
    const v1::AssignmentPage& assignment) {
  const auto is_held = [&](uint32_t shard) { return shard < state_.plan().shards.size(); };
  const int known = assignment.known_shards_size();
  if (assignment.piece_bytes() < 16 || assignment.piece_bytes() > kPieceBytes ||
      !std::ranges::all_of(assignment.write(), is_held) ||
      !std::ranges::all_of(assignment.compare(), is_held) ||
      assignment.known_pieces_size() != known ||
      assignment.known_digests().size() != known * Digest::kEncodedBytes) {
    return Nonsense();
  }
  if (std::exchange(piece_bytes_, assignment.piece_bytes()) != piece_bytes_) pieces_.clear();
  const absl::flat_hash_set<std::string> lost(assignment.lost_packs().begin(),
                                              assignment.lost_packs().end());

  std::vector<std::vector<Piece*>> frames;
  int64_t frame_bytes = 0;
  pieces_.reserve(assignment.write_size());
  for (const uint32_t shard : assignment.write()) {
    const PieceCut cut = state_.Cut(shard, piece_bytes_);
    RETURN_IF_ERROR(CheckLimit("pieces", cut.count(), kMaxPieces));
    std::vector<Piece>& pieces = pieces_[shard];
    pieces.resize(cut.count());
    for (uint32_t index = 0; index < pieces.size(); ++index) {
      Piece& piece = pieces[index];
      if (piece.pack_id && !lost.contains(*piece.pack_id)) {
        watch_.Progress(piece.length_bytes);
        continue;
      }
      piece = {shard, index, static_cast<uint32_t>(cut.PieceBytes(index))};
      if (frames.empty() || frame_bytes + piece.length_bytes > kPieceBytes ||
          std::ssize(frames.back()) == kMaxFramePieces) {
        frames.emplace_back();
        frame_bytes = 0;
      }
      frames.back().push_back(&piece);
      frame_bytes += piece.length_bytes;
    }
  }
  for (int i = 0; i < known; ++i) {
    const auto shard = pieces_.find(assignment.known_shards(i));
    if (shard == pieces_.end()) return Nonsense();
    // A value may have shrunk since its pieces were stored.
    if (assignment.known_pieces(i) >= shard->second.size()) continue;
    shard->second[assignment.known_pieces(i)].known_digest =
        std::string_view(assignment.known_digests())
            .substr(i * Digest::kEncodedBytes, Digest::kEncodedBytes);
  }
  return frames;
}

absl::Status Upload::SendFrame(std::span<Piece* const> frame, PackSender& sender) {
  std::shared_ptr<std::byte[]> buffer;
  size_t buffered_bytes = 0;
  v1::WriteRequest request;
  std::vector<Bytes> payload;
  std::vector<Piece*> changed;
  int64_t frame_bytes = 0;
  for (Piece* piece : frame) {
    frame_bytes += piece->length_bytes;
    const Box region = state_.Cut(piece->shard, piece_bytes_).Piece(piece->index);
    Bytes bytes =
        piece->length_bytes < kBorrowBytes ? Bytes() : state_.Borrow(piece->shard, region);
    const bool copied = bytes.empty();
    if (copied) {
      if (!buffer) buffer = TakeFrameBuffer();
      const MutableBytes copy(buffer.get() + buffered_bytes, piece->length_bytes);
      RETURN_IF_ERROR(watch_.Fatal(state_.Read(piece->shard, region, copy)));
      bytes = copy;
    }
    piece->digest = Digest::Of(bytes);
    piece->reused = piece->digest.encoded() == piece->known_digest;
    if (piece->reused) continue;

    if (copied) buffered_bytes += bytes.size();
    if (!payload.empty() && std::to_address(payload.back().end()) == bytes.data()) {
      payload.back() = {payload.back().data(), payload.back().size() + bytes.size()};
    } else {
      payload.push_back(bytes);
    }
    v1::PieceHeader& header = *request.add_pieces();
    header.set_length_bytes(piece->length_bytes);
    header.mutable_digest()->assign(piece->digest.encoded());
    changed.push_back(piece);
    sent_bytes_ += piece->length_bytes;
  }
  if (!changed.empty()) {
    RETURN_IF_ERROR(sender.Send(Encode(request, std::move(payload), std::move(buffer)), changed));
  }
  watch_.Progress(frame_bytes);
  return absl::OkStatus();
}

absl::Status Upload::DigestReplicas(const v1::AssignmentPage& assignment, const Tick& tick) {
  replica_digests_.clear();
  if (assignment.compare().empty()) return absl::OkStatus();
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  for (const uint32_t shard : assignment.compare()) {
    RETURN_IF_ERROR(tick());
    const absl::StatusOr<Digest> digest = state_.ReplicaDigest(shard, {scratch.get(), kPieceBytes});
    RETURN_IF_ERROR(watch_.Fatal(digest.status()));
    replica_digests_.push_back(*digest);
    watch_.Alive();
  }
  return absl::OkStatus();
}

absl::Status Upload::Fulfil(const v1::AssignmentPage& assignment,
                            absl::FunctionRef<absl::Status()> supervise) {
  ASSIGN_OR_RETURN(const std::vector<std::vector<Piece*>> frames, Prepare(assignment));
  std::atomic<size_t> next_frame = 0;
  std::atomic_flag replicas_taken;
  const auto work = [&](const Tick& tick) {
    if (!replicas_taken.test_and_set()) RETURN_IF_ERROR(DigestReplicas(assignment, tick));
    PackSender sender(watch_.connection(), assignment.ticket(), tick);
    for (size_t i = next_frame++; i < frames.size(); i = next_frame++) {
      RETURN_IF_ERROR(tick());
      RETURN_IF_ERROR(SendFrame(frames[i], sender));
    }
    return sender.Seal();
  };
  const int threads = std::clamp<int64_t>(std::ssize(frames) / kFramesPerThread, 1,
                                          watch_.connection().options().streams);
  return watch_.RunThreads(threads, work, supervise);
}

absl::Status Upload::Report(const v1::AssignmentPage& assignment,
                            absl::FunctionRef<absl::Status(const v1::SaveRequest&)> send) const {
  v1::SaveRequest request;
  v1::ReportPage& page = *request.mutable_report();
  int items = 0;
  const auto added = [&] {
    if (++items % kReportPageItems != 0) return absl::OkStatus();
    absl::Status sent = send(request);
    page.Clear();
    return sent;
  };
  for (const uint32_t shard : assignment.write()) {
    if (state_.EntryOf(shard).kind != EntryKind::kTensor) {
      v1::ValueLength& length = *page.add_value_lengths();
      length.set_shard(shard);
      length.set_length_bytes(state_.LengthBytes(shard));
      RETURN_IF_ERROR(added());
    }
    for (const Piece& piece : pieces_.at(shard)) {
      v1::PieceReport& report = *page.add_pieces();
      report.set_shard(shard);
      report.mutable_digest()->assign(piece.digest.encoded());
      if (!piece.reused) report.set_pack_id(*piece.pack_id);
      report.set_slot(piece.slot);
      RETURN_IF_ERROR(added());
    }
  }
  for (const Digest& digest : replica_digests_) {
    page.add_replica_digests()->assign(digest.encoded());
    RETURN_IF_ERROR(added());
  }
  page.set_last(true);
  return send(request);
}

int64_t Upload::ReusedBytes() const {
  int64_t bytes = 0;
  for (const auto& [shard, pieces] : pieces_) {
    for (const Piece& piece : pieces) bytes += piece.reused ? piece.length_bytes : 0;
  }
  return bytes;
}

}  // namespace shardkeep
