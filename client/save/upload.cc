// Each thread takes the next frame, hashes its pieces, and sends those that changed on a stream of
// its own. Large dense pieces go from the caller's memory straight to the socket.
#include "client/save/upload.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "common/limits.h"
#include "common/status.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep::internal {
namespace {

// Below this, copying costs less than a slice of its own.
constexpr int64_t kBorrowBytes = 32 * kKiB;
// Below this, naming a base costs most of what a delta could save.
constexpr uint32_t kLeastKeptBytes = 256;
constexpr int64_t kFramesPerThread = 2;
constexpr size_t kFramesForWindow = 16;
constexpr int kReportPageItems = 16'384;

absl::Status Nonsense() { return absl::InternalError("the server's assignment makes no sense"); }

}  // namespace

absl::StatusOr<std::vector<Upload::Piece*>> Upload::Prepare(const v1::AssignmentPage& assignment) {
  const auto is_held = [&](uint32_t shard) { return shard < state_.plan().shards.size(); };
  const int known = assignment.known_shards_size();
  if (assignment.piece_bytes() < 16 || assignment.piece_bytes() > kPieceBytes ||
      !std::ranges::all_of(assignment.write(), is_held) ||
      !std::ranges::all_of(assignment.compare(), is_held) ||
      assignment.known_pieces_size() != known ||
      assignment.known_digests().size() != known * Digest::kEncodedBytes) {
    return Nonsense();
  }
  StowCopies();
  for (auto& [shard, pieces] : pieces_) {
    for (Piece& piece : pieces) {  // The last assignment is gone.
      piece.known_digest = {};
      piece.known_place = nullptr;
    }
  }
  if (std::exchange(piece_bytes_, assignment.piece_bytes()) != piece_bytes_) pieces_.clear();
  const absl::flat_hash_set<std::string> lost(assignment.lost_packs().begin(),
                                              assignment.lost_packs().end());

  std::vector<Piece*> pending;
  pieces_.reserve(assignment.write_size());
  for (const uint32_t shard : assignment.write()) {
    const PieceCut cut = state_.Cut(shard, piece_bytes_);
    RETURN_IF_ERROR(CheckLimit("pieces", cut.count(), kMaxPieces));
    std::vector<Piece>& pieces = pieces_[shard];
    pieces.resize(cut.count());
    for (uint32_t index = 0; index < pieces.size(); ++index) {
      Piece& piece = pieces[index];
      if (const auto& pack = piece.placement.pack_id; pack && !lost.contains(*pack)) {
        monitor_.Progress(piece.length_bytes);
        continue;
      }
      piece = {shard, index, static_cast<uint32_t>(cut.PieceBytes(index))};
      pending.push_back(&piece);
    }
  }
  for (int i = 0; i < known; ++i) {
    const auto shard = pieces_.find(assignment.known_shards(i));
    if (shard == pieces_.end()) return Nonsense();
    // A value may have shrunk since its pieces were stored.
    if (assignment.known_pieces(i) >= shard->second.size()) continue;
    Piece& piece = shard->second[assignment.known_pieces(i)];
    piece.known_digest = std::string_view(assignment.known_digests())
                             .substr(i * Digest::kEncodedBytes, Digest::kEncodedBytes);
    const bool is_placed =
        i < assignment.known_places_size() && assignment.known_places(i).has_piece();
    piece.known_place = is_placed ? &assignment.known_places(i) : nullptr;
  }
  DealCopies();
  return pending;
}

Upload::Frames Upload::Group(std::span<Piece* const> pieces) {
  Frames frames;
  int64_t frame_bytes = 0;
  for (Piece* piece : pieces) {
    if (frames.empty() || frame_bytes + piece->length_bytes > kPieceBytes ||
        std::ssize(frames.back()) == kMaxFramePieces) {
      frames.emplace_back();
      frame_bytes = 0;
    }
    frames.back().push_back(piece);
    frame_bytes += piece->length_bytes;
  }
  return frames;
}

void Upload::DealCopies() {
  if (kept_ == nullptr) return;
  for (auto& [shard, pieces] : pieces_) {
    for (Piece& piece : pieces) {
      const auto copy =
          kept_->find(piece.placement.pack_id ? piece.digest.encoded() : piece.known_digest);
      // A value may have another length than it had.
      if (copy != kept_->end() && copy->second.size() == piece.length_bytes) {
        piece.copy = kept_->extract(copy);
      }
    }
  }
  kept_->clear();
}

void Upload::UpdateCopy(Piece& piece, Bytes bytes) {
  if (kept_ == nullptr || bytes.size() < kLeastKeptBytes) return;
  if (!piece.copy) {
    KeptPieces one;
    piece.copy = one.extract(one.emplace());
  }
  if (piece.copy.key() == piece.digest.encoded()) return;
  piece.copy.key() = piece.digest.encoded();
  piece.copy.mapped().assign(AsText(bytes));
}

void Upload::StowCopies() {
  if (kept_ == nullptr) return;
  for (auto& [shard, pieces] : pieces_) {
    for (Piece& piece : pieces) kept_->insert(std::move(piece.copy));
  }
}

absl::StatusOr<Shortest> Upload::EncodeChanged(Piece& piece, Bytes bytes, MutableBytes room,
                                               PackSender& sender) {
  const int word_bytes = WordBytes(state_.EntryOf(piece.shard).dtype);
  if (piece.copy && piece.known_place != nullptr) {
    ASSIGN_OR_RETURN(const bool takes_deltas, sender.TakesDeltas());
    if (takes_deltas) {
      const MutableBytes copy = AsMutableBytes(piece.copy.mapped());
      const Delta delta = Delta::Between(word_bytes, copy, bytes);
      delta.ApplyTo(copy);  // Where little has changed, this is quicker than copying.
      piece.copy.key() = piece.digest.encoded();
      return Shortest::Of(delta, bytes, room);
    }
  }
  const Bytes encoded = Compress(word_bytes, bytes, room);
  if (encoded.empty()) return Shortest{Shortest::Kind::kPlain, bytes};
  return Shortest{Shortest::Kind::kCompressed, encoded};
}

absl::Status Upload::SendFrame(std::span<Piece* const> pieces, PackSender& sender) {
  PieceFrame frame;
  size_t buffered_bytes = 0;
  const auto room = [&](size_t bytes) {
    if (!frame.buffer) frame.buffer = TakeFrameBuffer();
    return MutableBytes(frame.buffer.get() + buffered_bytes, bytes);
  };
  const bool encodes = compress_ || kept_ != nullptr;
  const std::shared_ptr<std::byte[]> scratch = encodes ? TakeFrameBuffer() : nullptr;
  int64_t frame_bytes = 0;
  for (Piece* piece : pieces) {
    const uint32_t length_bytes = piece->length_bytes;
    frame_bytes += length_bytes;
    const Box region = state_.Cut(piece->shard, piece_bytes_).Piece(piece->index);
    Bytes bytes = length_bytes < kBorrowBytes ? Bytes() : state_.Borrow(piece->shard, region);
    bool buffered = bytes.empty();
    if (buffered) {
      RETURN_IF_ERROR(monitor_.Fatal(state_.Read(piece->shard, region, room(length_bytes))));
      bytes = room(length_bytes);
    }
    piece->digest = Digest::Of(bytes);
    piece->reused = piece->digest.encoded() == piece->known_digest;
    Shortest sent{Shortest::Kind::kPlain, bytes};
    if (encodes && !piece->reused) {
      ASSIGN_OR_RETURN(sent, EncodeChanged(*piece, bytes, {scratch.get(), length_bytes}, sender));
    }
    UpdateCopy(*piece, bytes);
    if (piece->reused) continue;

    PieceForm form{length_bytes, piece->digest};
    if (sent.kind == Shortest::Kind::kCompressed) form = form.CompressedTo(sent.bytes);
    if (sent.kind != Shortest::Kind::kPlain) {
      CopyBytes(sent.bytes, room(sent.bytes.size()).data());
      bytes = room(sent.bytes.size());
      buffered = true;
    }
    if (buffered) buffered_bytes += bytes.size();
    frame.Add(form, bytes, piece->placement);
    if (sent.kind == Shortest::Kind::kDelta)
      frame.MarkDelta(bytes.size(), *piece->known_place, compress_);
    sent_bytes_ += std::ssize(bytes);
  }
  if (!frame.placements.empty()) RETURN_IF_ERROR(sender.Send(std::move(frame)));
  monitor_.Progress(frame_bytes);
  return absl::OkStatus();
}

absl::Status Upload::DigestReplicas(const v1::AssignmentPage& assignment, const Tick& tick) {
  replica_digests_.clear();
  if (assignment.compare().empty()) return absl::OkStatus();
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  for (const uint32_t shard : assignment.compare()) {
    RETURN_IF_ERROR(tick());
    const absl::StatusOr<Digest> digest = state_.ReplicaDigest(shard, {scratch.get(), kPieceBytes});
    RETURN_IF_ERROR(monitor_.Fatal(digest.status()));
    replica_digests_.push_back(*digest);
    monitor_.Alive();
  }
  return absl::OkStatus();
}

absl::Status Upload::Fulfil(const v1::AssignmentPage& assignment,
                            absl::FunctionRef<absl::Status()> supervise) {
  ASSIGN_OR_RETURN(std::vector<Piece*> pending, Prepare(assignment));
  RETURN_IF_ERROR(SendAll(pending, assignment, /*digests_replicas=*/true, supervise));
  // What is left are the deltas that the server refused.
  std::erase_if(pending, [](const Piece* it) { return it->reused || it->placement.pack_id; });
  if (pending.empty()) return absl::OkStatus();
  for (Piece* piece : pending) piece->known_place = nullptr;
  RETURN_IF_ERROR(SendAll(pending, assignment, /*digests_replicas=*/false, supervise));
  const auto is_lost = [](const Piece* it) { return !it->reused && !it->placement.pack_id; };
  return std::ranges::any_of(pending, is_lost) ? Nonsense() : absl::OkStatus();
}

absl::Status Upload::SendAll(std::span<Piece* const> pieces, const v1::AssignmentPage& assignment,
                             bool digests_replicas, absl::FunctionRef<absl::Status()> supervise) {
  const Frames frames = Group(pieces);
  const std::vector<std::string> servers = monitor_.connection().Usable(
      {assignment.data_servers().begin(), assignment.data_servers().end()});
  std::atomic<size_t> next_server = 0;
  std::atomic<size_t> next_frame = 0;
  std::atomic_flag replicas_taken;
  const auto work = [&](const Tick& tick) {
    if (digests_replicas && !replicas_taken.test_and_set())
      RETURN_IF_ERROR(DigestReplicas(assignment, tick));
    PackSender sender(monitor_, {servers[next_server++ % servers.size()], assignment.direct()},
                      assignment.ticket(), tick, frames.size() >= kFramesForWindow);
    for (size_t i = next_frame++; i < frames.size(); i = next_frame++) {
      RETURN_IF_ERROR(tick());
      RETURN_IF_ERROR(SendFrame(frames[i], sender));
    }
    return sender.Finish();
  };
  const int threads = std::clamp<int64_t>(std::ssize(frames) / kFramesPerThread, 1,
                                          monitor_.connection().options().streams);
  return monitor_.RunThreads(threads, work, supervise);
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
      if (!piece.reused) report.set_pack_id(*piece.placement.pack_id);
      report.set_slot(piece.placement.slot);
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

}  // namespace shardkeep::internal
