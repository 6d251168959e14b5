// DataService.Write: one pack, with each piece checked against its digest as it arrives.
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "server/cluster/catalog_link.h"
#include "server/load/shared_deltas.h"
#include "server/rpc/methods.h"
#include "server/save/piece_rebuilder.h"
#include "server/storage/pack.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/piece_read.h"
#include "transport/same_host.h"

namespace shardkeep::server {
namespace {

// One frame for the client to fill while the other is on its way to the disk.
constexpr size_t kWindowBytes = 2 * kPieceBytes;

// Null for a piece that is sent whole.
using DeltasByPiece = std::vector<const v1::PieceDelta*>;

absl::StatusOr<DeltasByPiece> DeltasOf(const v1::WriteRequest& request) {
  DeltasByPiece deltas(request.pieces_size());
  int64_t rebuilt_bytes = 0;
  for (const v1::PieceDelta& delta : request.deltas()) {
    const v1::PieceHeader& piece = delta.piece() < deltas.size()
                                       ? request.pieces(static_cast<int>(delta.piece()))
                                       : v1::PieceHeader::default_instance();
    if (delta.length_bytes() == 0 || delta.length_bytes() > piece.length_bytes() ||
        piece.codec() != v1::CODEC_UNSPECIFIED) {
      return InvalidArgument("a delta does not fit its piece");
    }
    deltas[delta.piece()] = &delta;
    rebuilt_bytes += piece.length_bytes();
  }
  RETURN_IF_ERROR(CheckLimit("bytes in a frame", rebuilt_bytes, kMaxFrameBytes));
  return deltas;
}

uint32_t SentBytes(const v1::PieceHeader& piece, const v1::PieceDelta* delta) {
  return delta != nullptr ? delta->length_bytes() : piece.length_bytes();
}

class WriteHandler final : public Handler {
 public:
  explicit WriteHandler(CallContext context) : context_(std::move(context)) {}

  Step Poll() override {
    if (response_) return Encode(*std::exchange(response_, std::nullopt));
    return sealed_ ? Step(absl::OkStatus()) : Wait();
  }

  absl::Status OnRequest(const Inbound& frame) override {
    v1::WriteRequest request;
    ASSIGN_OR_RETURN(PayloadReader payload, Decode(frame, &request));
    if (request.has_start() == pack_.has_value()) {
      return InvalidArgument("a pack's first message, and only that, has `start`");
    }
    if (request.has_start()) project_ = request.start().project();
    RETURN_IF_ERROR(context_.caller.Require(Right::kWrite, project_));
    if (request.has_start()) RETURN_IF_ERROR(Start(request));
    RETURN_IF_ERROR(CheckLimit("pieces in a frame", request.pieces_size(), kMaxFramePieces));
    ASSIGN_OR_RETURN(const DeltasByPiece deltas, DeltasOf(request));
    if (request.has_window_offset_bytes()) {
      if (payload.remaining() > 0)
        return InvalidArgument("a frame has both a payload and a window");
      ASSIGN_OR_RETURN(payload, InWindow(request, deltas));
    }
    for (int i = 0; i < request.pieces_size(); ++i) {
      ASSIGN_OR_RETURN(const PieceForm form, FromProto(request.pieces(i)));
      const uint32_t sent_bytes = SentBytes(request.pieces(i), deltas[i]);
      if (sent_bytes > payload.remaining()) {
        return InvalidArgument("the payload is shorter than its pieces");
      }
      RETURN_IF_ERROR(deltas[i] != nullptr ? AddRebuilt(form, *deltas[i], payload)
                                           : Add(form, payload));
      context_.roles.metrics.received_bytes += sent_bytes;
    }
    if (payload.remaining() > 0) return InvalidArgument("the payload is longer than its pieces");
    if (request.confirm() && !response_) response_.emplace().set_taken(true);
    return request.seal() ? Seal() : absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override { return InvalidArgument("the pack was not sealed"); }

 private:
  absl::Status Start(const v1::WriteRequest& request) {
    RETURN_IF_ERROR(ValidateProject(project_));
    const SaveId save{request.start().save_id()};
    const PackId id =
        context_.roles.link->NewPackId(request.start().spread() ? Spread(save) : save);
    ASSIGN_OR_RETURN(pack_, PackWriter::Create(context_.roles.blobs, project_, id, Reserve::kKeep));
    if (request.has_mailbox() && context_.roles.same_host) {
      window_ = Window::Offer(request.mailbox(), kWindowBytes);
    }
    response_.emplace().set_ready(true);
    response_->set_pack_bytes(context_.roles.blobs.pack_bytes());
    response_->set_takes_deltas(true);
    response_->set_window_bytes(window_ ? kWindowBytes : 0);
    return absl::OkStatus();
  }

  // These bytes are hashed once they are copied, so a client that changes them too soon is refused.
  absl::StatusOr<PayloadReader> InWindow(const v1::WriteRequest& request,
                                         const DeltasByPiece& deltas) {
    uint64_t bytes = 0;
    for (int i = 0; i < request.pieces_size(); ++i)
      bytes += SentBytes(request.pieces(i), deltas[i]);
    if (!window_ || request.window_offset_bytes() + bytes > kWindowBytes) {
      return InvalidArgument("the frame is not inside a window");
    }
    context_.roles.metrics.window_bytes += static_cast<int64_t>(bytes);
    return PayloadReader(
        std::vector<Bytes>{window_->bytes().subspan(request.window_offset_bytes(), bytes)});
  }

  absl::Status Add(const PieceForm& form, PayloadReader& payload) {
    RETURN_IF_ERROR(pack_->StartPiece(pack_->NextId(), form));
    ASSIGN_OR_RETURN(const bool sound, form.codec == Codec::kNone ? AppendPlain(form, payload)
                                                                  : AppendEncoded(form, payload));
    if (!sound) {
      return Error({Reason::kDamagedInTransit},
                   "a piece does not match its digest; was its tensor changed during the save?");
    }
    return absl::OkStatus();
  }

  absl::Status AddRebuilt(const PieceForm& form, const v1::PieceDelta& delta,
                          PayloadReader& payload) {
    ASSIGN_OR_RETURN(const PieceRead base, FromProto(delta.base()));
    const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
    const MutableBytes encoded(buffer.get(), delta.length_bytes());
    RETURN_IF_ERROR(payload.CopyTo(encoded));
    if (!rebuilder_) rebuilder_.emplace(context_.roles.blobs, project_);
    const auto piece = rebuilder_->Rebuild(form, base, encoded, delta.compress());
    if (!piece) {
      ++context_.roles.metrics.refused_deltas;
      refused_.push_back(pack_->NextId().slot + refused_.size());
      return CheckLimit("pieces in a pack", refused_.size(), kMaxPackPieces);
    }
    context_.roles.deltas.NoteSaved(project_, base.form, form, encoded);
    RETURN_IF_ERROR(pack_->StartPiece(pack_->NextId(), piece->form));
    return pack_->Append(piece->stored);
  }

  // Both return whether the piece matches its digest.
  absl::StatusOr<bool> AppendPlain(const PieceForm& form, PayloadReader& payload) {
    RETURN_IF_ERROR(pack_->AppendFrom(
        form.length_bytes, [&](MutableBytes room) { return payload.CopyTo(room, &hasher_); }));
    return hasher_.Finish() == form.digest;
  }

  absl::StatusOr<bool> AppendEncoded(const PieceForm& form, PayloadReader& payload) {
    const std::array buffers = {TakeFrameBuffer(), TakeFrameBuffer()};
    const MutableBytes stored(buffers[0].get(), form.length_bytes);
    RETURN_IF_ERROR(payload.CopyTo(stored));
    RETURN_IF_ERROR(pack_->Append(stored));
    return DecodePiece(form, stored, {buffers[1].get(), form.decoded_bytes}).ok();
  }

  absl::Status Seal() {
    ASSIGN_OR_RETURN(const PackIndex index, std::move(*pack_).Seal());
    response_.emplace().set_pack_id(index.id().Encode());
    response_->mutable_refused()->Assign(refused_.begin(), refused_.end());
    sealed_ = true;
    return absl::OkStatus();
  }

  const CallContext context_;
  std::string project_;
  std::optional<PackWriter> pack_;
  std::optional<Window> window_;
  Hasher hasher_;
  std::optional<PieceRebuilder> rebuilder_;
  std::vector<uint32_t> refused_;
  std::optional<v1::WriteResponse> response_;
  bool sealed_ = false;
};

}  // namespace

std::unique_ptr<Handler> MakeWriteHandler(CallContext context) {
  return std::make_unique<WriteHandler>(std::move(context));
}

}  // namespace shardkeep::server
