// DataService.Write: one pack, with each piece checked against its digest as it arrives.
#include "common/status.h"
#include "proto/convert.h"
#include "server/rpc/methods.h"
#include "server/store.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep {
namespace {

class WriteHandler final : public Handler {
 public:
  explicit WriteHandler(CallContext context) : context_(std::move(context)) {}

  Step Poll() override {
    if (response_) return Encode(*std::exchange(response_, std::nullopt));
    return sealed_ ? Step(absl::OkStatus()) : Wait();
  }

  absl::Status OnRequest(const Inbound& frame) override {
    v1::WriteRequest request;
    ASSIGN_OR_RETURN(SliceReader payload, Decode(frame, &request));
    if (request.has_start() == pack_.has_value()) {
      return InvalidArgument("a pack's first message, and only that, has `start`");
    }
    if (request.has_start()) project_ = request.start().project();
    RETURN_IF_ERROR(context_.caller.Require(Right::kWrite, project_));
    if (request.has_start()) RETURN_IF_ERROR(Start(SaveId{request.start().save_id()}));
    for (const v1::PieceHeader& piece : request.pieces()) RETURN_IF_ERROR(Add(piece, payload));
    if (payload.remaining() > 0) return InvalidArgument("the payload is longer than its pieces");
    return request.seal() ? Seal() : absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override { return InvalidArgument("the pack was not sealed"); }

 private:
  absl::Status Start(SaveId save) {
    RETURN_IF_ERROR(ValidateProject(project_));
    ASSIGN_OR_RETURN(pack_, PackWriter::Create(*context_.store.blobs, project_, PackId::New(save),
                                               Need::kOrdinary));
    response_.emplace().set_ready(true);
    return absl::OkStatus();
  }

  absl::Status Add(const v1::PieceHeader& piece, SliceReader& payload) {
    RETURN_IF_ERROR(ValidateCodec(piece.codec()));
    ASSIGN_OR_RETURN(const Digest digest, Digest::Decode(piece.digest()));
    if (piece.length_bytes() > payload.remaining()) {
      return InvalidArgument("the payload is shorter than its pieces");
    }
    RETURN_IF_ERROR(pack_->StartPiece(pack_->NextId(), piece.length_bytes(), digest));
    absl::Status appended;
    payload.Consume(piece.length_bytes(), [&](Bytes part) {
      hasher_.Add(part);
      if (appended.ok()) appended = pack_->Append(part);
    });
    RETURN_IF_ERROR(appended);
    if (hasher_.Finish() != digest) {
      return Error({Reason::kDamagedInTransit},
                   "a piece does not match its digest; was its tensor changed during the save?");
    }
    context_.store.metrics.received_bytes += piece.length_bytes();
    return absl::OkStatus();
  }

  absl::Status Seal() {
    ASSIGN_OR_RETURN(const PackIndex index, std::move(*pack_).Seal());
    response_.emplace().set_pack_id(index.id().Encode());
    sealed_ = true;
    return absl::OkStatus();
  }

  const CallContext context_;
  std::string project_;
  std::optional<PackWriter> pack_;
  Hasher hasher_;
  std::optional<v1::WriteResponse> response_;
  bool sealed_ = false;
};

}  // namespace

std::unique_ptr<Handler> MakeWriteHandler(CallContext context) {
  return std::make_unique<WriteHandler>(std::move(context));
}

}  // namespace shardkeep
