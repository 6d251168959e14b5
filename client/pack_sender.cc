#include "client/pack_sender.h"

#include "common/limits.h"
#include "common/status.h"
#include "proto/piece_read.h"

namespace shardkeep {
namespace {

// Bounds what a broken connection costs, and how long a stream keeps its turn at a busy server.
constexpr int64_t kPackBytes = 128 * kMiB;
// This, and not gRPC's window, which grows without bound, limits what the server buffers.
constexpr size_t kFramesInFlight = 4;

}  // namespace

void PieceFrame::Add(const PieceForm& form, Bytes bytes, Placement& placement) {
  if (!payload.empty() && std::to_address(payload.back().end()) == bytes.data()) {
    payload.back() = {payload.back().data(), payload.back().size() + bytes.size()};
  } else {
    payload.push_back(bytes);
  }
  ToProto(form, request.add_pieces());
  placements.push_back(&placement);
}

absl::Status PackSender::Send(PieceFrame frame) {
  if (!stream_) RETURN_IF_ERROR(Open());
  const size_t most_unanswered = window_ ? window_->bytes().size() / kPieceBytes : kFramesInFlight;
  if (v1::WriteResponse taken; frames_ >= most_unanswered) {
    RETURN_IF_ERROR(stream_->Receive(&taken, tick_));
  }
  frame.request.set_confirm(true);
  if (window_) {
    RETURN_IF_ERROR(SendThroughWindow(frame));
  } else {
    RETURN_IF_ERROR(stream_->Send(
        Encode(frame.request, std::move(frame.payload), std::move(frame.buffer)), tick_));
  }
  ++frames_;
  for (Placement* placement : frame.placements) {
    placement->slot = unsealed_.size();
    unsealed_.push_back(placement);
  }
  for (const v1::PieceHeader& piece : frame.request.pieces())
    unsealed_bytes_ += piece.length_bytes();
  const bool full =
      unsealed_bytes_ >= kPackBytes || std::ssize(unsealed_) > kMaxPackPieces - kMaxFramePieces;
  return full ? Seal() : absl::OkStatus();
}

absl::Status PackSender::SendThroughWindow(PieceFrame& frame) {
  const size_t offset_bytes = frames_ * kPieceBytes % window_->bytes().size();
  std::byte* next = window_->bytes().data() + offset_bytes;
  for (const Bytes part : frame.payload) next = CopyBytes(part, next);
  frame.request.set_window_offset_bytes(offset_bytes);
  return stream_->Send(Encode(frame.request), tick_);
}

absl::Status PackSender::Seal() {
  if (!stream_) return absl::OkStatus();
  v1::WriteRequest request;
  request.set_seal(true);
  RETURN_IF_ERROR(stream_->Send(Encode(request), tick_, /*last=*/true));
  v1::WriteResponse reply;
  while (!reply.has_pack_id()) RETURN_IF_ERROR(stream_->Receive(&reply, tick_));
  const auto pack_id = std::make_shared<const std::string>(reply.pack_id());
  for (Placement* placement : std::exchange(unsealed_, {})) placement->pack_id = pack_id;
  unsealed_bytes_ = 0;
  frames_ = 0;
  window_.reset();
  stream_.reset();
  return absl::OkStatus();
}

absl::Status PackSender::Open() {
  stream_.emplace(connection_, Lane::kData, "DataService/Write");
  v1::WriteRequest request;
  *request.mutable_start() = ticket_;
  std::optional<Mailbox> mailbox;
  if (wants_window_ && connection_.may_share_host()) {
    mailbox.emplace().Describe(request.mutable_mailbox());
  }
  v1::WriteResponse ready;
  RETURN_IF_ERROR(stream_->Send(Encode(request), tick_));
  RETURN_IF_ERROR(stream_->Receive(&ready, tick_));
  if (!mailbox) return absl::OkStatus();
  if (ready.window_bytes() % kPieceBytes == 0) window_ = Window::Accept(*mailbox, ready.window_bytes());
  if (!window_) connection_.SetRemote();
  return absl::OkStatus();
}

}  // namespace shardkeep
