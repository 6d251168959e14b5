#include "client/save/pack_sender.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "transport/piece_read.h"

namespace shardkeep::internal {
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

void PieceFrame::MarkDelta(size_t length_bytes, const v1::PieceRead& base, bool compress) {
  v1::PieceDelta& delta = *request.add_deltas();
  delta.set_piece(request.pieces_size() - 1);
  delta.set_length_bytes(length_bytes);
  *delta.mutable_base() = base;
  delta.set_compress(compress);
}

absl::StatusOr<bool> PackSender::TakesDeltas() {
  if (!open_) RETURN_IF_ERROR(Open());
  return open_->takes_deltas;
}

absl::Status PackSender::Send(PieceFrame frame) {
  if (!open_) RETURN_IF_ERROR(Open());
  RETURN_IF_ERROR(Collect(/*wait=*/false));
  Pack& pack = *open_;
  const size_t most_unanswered =
      pack.window ? pack.window->bytes().size() / kPieceBytes : kFramesInFlight;
  if (v1::WriteResponse taken; pack.frames >= most_unanswered) {
    RETURN_IF_ERROR(pack.stream->Receive(&taken, tick_));
  }
  frame.request.set_confirm(true);
  if (pack.window) {
    RETURN_IF_ERROR(SendThroughWindow(frame));
  } else {
    RETURN_IF_ERROR(
        pack.stream->Send(Encode(frame.request, std::move(frame.payload), std::move(frame.buffer)),
                          tick_, /*last=*/false));
  }
  ++pack.frames;
  pack.placements.insert(pack.placements.end(), frame.placements.begin(), frame.placements.end());
  for (const v1::PieceHeader& piece : frame.request.pieces())
    pack.room_bytes -= piece.length_bytes();
  const bool full =
      pack.room_bytes <= 0 || std::ssize(pack.placements) > kMaxPackPieces - kMaxFramePieces;
  return full ? Seal() : absl::OkStatus();
}

absl::Status PackSender::SendThroughWindow(PieceFrame& frame) {
  const MutableBytes window = open_->window->bytes();
  const size_t offset_bytes = open_->frames * kPieceBytes % window.size();
  std::byte* next = window.data() + offset_bytes;
  for (const Bytes part : frame.payload) next = CopyBytes(part, next);
  frame.request.set_window_offset_bytes(offset_bytes);
  return open_->stream->Send(Encode(frame.request), tick_, /*last=*/false);
}

absl::Status PackSender::Seal() {
  v1::WriteRequest request;
  request.set_seal(true);
  RETURN_IF_ERROR(open_->stream->Send(Encode(request), tick_, /*last=*/true));
  RETURN_IF_ERROR(Collect(/*wait=*/true));
  sealing_ = std::move(open_);
  return absl::OkStatus();
}

absl::Status PackSender::Collect(bool wait) {
  for (v1::WriteResponse reply; sealing_;) {
    ASSIGN_OR_RETURN(std::optional<Inbound> frame, sealing_->stream->TryReceive());
    if (!frame && !wait) break;
    RETURN_IF_ERROR(frame ? Decode(*frame, &reply).status()
                          : sealing_->stream->Receive(&reply, tick_));
    if (!reply.has_pack_id()) continue;
    const auto pack_id = std::make_shared<const std::string>(reply.pack_id());
    uint32_t slot = 0;
    for (uint32_t i = 0; i < sealing_->placements.size(); ++i) {
      if (!std::ranges::binary_search(reply.refused(), i))
        *sealing_->placements[i] = {slot++, pack_id};
    }
    sealing_->stream->Done();
    sealing_ = nullptr;
    monitor_.Gain();
  }
  return absl::OkStatus();
}

absl::Status PackSender::Finish() {
  if (open_) RETURN_IF_ERROR(Seal());
  return Collect(/*wait=*/true);
}

absl::Status PackSender::Open() {
  Connection& connection = monitor_.connection();
  ASSIGN_OR_RETURN(std::unique_ptr<PieceStream> stream,
                   OpenPieceStream(monitor_, "DataService/Write", server_, tick_));
  open_ = std::make_unique<Pack>(Pack{std::move(stream)});
  v1::WriteRequest request;
  *request.mutable_start() = ticket_;
  std::optional<Mailbox> mailbox;
  if (wants_window_ && server_.address.empty() && connection.may_share_host()) {
    mailbox.emplace().Describe(request.mutable_mailbox());
  }
  v1::WriteResponse ready;
  RETURN_IF_ERROR(open_->stream->Send(Encode(request), tick_, /*last=*/false));
  // The server may be waiting for the last pack's stream to end before it admits this one.
  RETURN_IF_ERROR(open_->stream->Receive(&ready, [&] {
    RETURN_IF_ERROR(Collect(/*wait=*/false));
    return tick_();
  }));
  open_->room_bytes =
      ready.pack_bytes() > 0 ? std::min<int64_t>(ready.pack_bytes(), kPackBytes) : kPackBytes;
  open_->takes_deltas = ready.takes_deltas();
  if (!mailbox) return absl::OkStatus();
  if (ready.window_bytes() % kPieceBytes == 0)
    open_->window = Window::Accept(*mailbox, ready.window_bytes());
  if (!open_->window) connection.SetRemote();
  return absl::OkStatus();
}

}  // namespace shardkeep::internal
