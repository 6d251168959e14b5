// DataService.Read: checks whole stored pieces, and sends only the elements that are wanted.
#include <set>

#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "proto/piece_read.h"
#include "proto/same_host.h"
#include "server/cluster/catalog_link.h"
#include "server/rpc/methods.h"
#include "server/rpc/simple_calls.h"
#include "server/storage/blob_names.h"
#include "server/storage/pack.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep {
namespace {

constexpr size_t kMaxOpenPacks = 16;

class ReadHandler final : public Handler {
 public:
  explicit ReadHandler(CallContext context) : context_(std::move(context)) {}

  Step Poll() override {
    if (response_) return *std::exchange(response_, std::nullopt);
    return finished_ ? Step(absl::OkStatus()) : Wait();
  }

  absl::Status OnRequest(const Inbound& frame) override {
    v1::ReadRequest request;
    RETURN_IF_ERROR(Decode(frame, &request).status());
    RETURN_IF_ERROR(context_.caller.Require(Right::kRead, request.project()));
    RETURN_IF_ERROR(ValidateProject(request.project()));
    if (project_.empty()) project_ = request.project();
    if (project_ != request.project()) return InvalidArgument("a stream reads from one project");
    RETURN_IF_ERROR(CheckLimit("reads in a request", request.reads_size(), kMaxFramePieces));
    may_compress_ = std::ranges::count(request.accepted_codecs(), v1::CODEC_SPLIT_ZSTD) > 0;

    v1::ReadResponse response;
    const std::shared_ptr<std::byte[]> payload = TakeFrameBuffer();
    int64_t wanted_bytes = 0;
    size_t filled_bytes = 0;
    for (const v1::PieceRead& asked : request.reads()) {
      ASSIGN_OR_RETURN(const PieceRead read, FromProto(asked));
      wanted_bytes += read.wanted_bytes;
      RETURN_IF_ERROR(CheckLimit("bytes in a request", wanted_bytes, kMaxFrameBytes));
      v1::ReadResult& result = *response.add_results();
      RETURN_IF_ERROR(
          Answer(read, MutableBytes(payload.get() + filled_bytes, read.wanted_bytes), result));
      filled_bytes += result.sent().length_bytes();
    }
    context_.roles.metrics.sent_bytes += filled_bytes;
    response_ = Encode(response, {Bytes(payload.get(), filled_bytes)}, payload);
    return absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override {
    finished_ = true;
    return absl::OkStatus();
  }

 private:
  absl::Status Answer(const PieceRead& read, MutableBytes out, v1::ReadResult& result) {
    ASSIGN_OR_RETURN(const PackId pack, PackId::Decode(read.pack_id));
    const absl::StatusOr<PieceForm> sent = Produce(pack, read, out);
    if (absl::IsNotFound(sent.status()) || absl::IsDataLoss(sent.status())) {
      result.set_outcome(absl::IsNotFound(sent.status()) ? v1::READ_OUTCOME_MISSING
                                                         : v1::READ_OUTCOME_DAMAGED);
      if (reported_.insert(pack).second) context_.roles.link->ReportDamage(project_, pack);
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(sent.status());
    result.set_outcome(v1::READ_OUTCOME_OK);
    ToProto(*sent, result.mutable_sent());
    return absl::OkStatus();
  }

  // Puts what is to be sent at the start of `out`. What was saved compressed travels compressed.
  absl::StatusOr<PieceForm> Produce(PackId id, const PieceRead& read, MutableBytes out) {
    ASSIGN_OR_RETURN(const ReadableFile* pack, Open(id));
    const bool compress = may_compress_ && read.form.codec != Codec::kNone;
    if (compress && !read.region) {
      RETURN_IF_ERROR(
          ReadStoredPiece(*pack, read.offset_bytes, read.form, out.first(read.form.length_bytes)));
      return read.form;
    }
    RETURN_IF_ERROR(ReadElements(*pack, read, reader_, out));
    PieceForm form{static_cast<uint32_t>(out.size()),
                   read.region ? Digest::Of(out) : read.form.digest};
    if (!compress) return form;
    const std::shared_ptr<std::byte[]> room = TakeFrameBuffer();
    const Bytes encoded = Compress(reader_.word_bytes(), out, {room.get(), kPieceBytes});
    if (encoded.empty()) return form;
    CopyBytes(encoded, out.data());
    return PieceForm{static_cast<uint32_t>(encoded.size()), form.digest, Codec::kSplitZstd,
                     form.decoded_bytes};
  }

  absl::StatusOr<const ReadableFile*> Open(PackId id) {
    if (const auto open = packs_.find(id); open != packs_.end()) return open->second.get();
    if (packs_.size() == kMaxOpenPacks) packs_.clear();
    ASSIGN_OR_RETURN(auto file, context_.roles.blobs.Open(PackName(project_, id)));
    return (packs_[id] = std::move(file)).get();
  }

  const CallContext context_;
  std::string project_;
  bool may_compress_ = false;
  std::map<PackId, std::unique_ptr<ReadableFile>> packs_;
  std::set<PackId> reported_;
  ElementReader reader_;
  std::optional<Outbound> response_;
  bool finished_ = false;
};

absl::Status LendPack(const CallContext& call, const v1::LendPackRequest& request,
                      v1::LendPackResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(Right::kRead, request.project()));
  RETURN_IF_ERROR(ValidateProject(request.project()));
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(request.pack_id()));
  if (!call.roles.same_host) return absl::OkStatus();
  const auto pack = call.roles.blobs.Open(PackName(request.project(), id));
  if (absl::IsNotFound(pack.status())) return NotFound("the project has no such pack");
  RETURN_IF_ERROR(pack.status());
  response.set_posted((*pack)->descriptor() >= 0 && Post(request.mailbox(), (*pack)->descriptor()));
  if (response.posted()) ++call.roles.metrics.lent_packs;
  return absl::OkStatus();
}

}  // namespace

std::unique_ptr<Handler> MakeReadHandler(CallContext context) {
  return std::make_unique<ReadHandler>(std::move(context));
}

Method LendPackMethod() { return Unary(LendPack); }

}  // namespace shardkeep
