// DataService.Read: checks whole stored pieces, and sends only the elements that are wanted.
#include <set>

#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "server/cluster/catalog_link.h"
#include "server/rpc/methods.h"
#include "server/rpc/simple_calls.h"
#include "server/storage/blob_names.h"
#include "server/storage/pack.h"
#include "server/storage/read_history.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/piece_read.h"
#include "transport/same_host.h"

namespace shardkeep::server {
namespace {

constexpr size_t kMaxOpenPacks = 16;

using Buffer = std::shared_ptr<std::byte[]>;

// The bytes of one reply: most end to end in one frame buffer, and some in buffers of their own.
class Payload {
 public:
  MutableBytes Room(size_t bytes) {
    if (!common_) buffers_->push_back(common_ = TakeFrameBuffer());
    return {common_.get() + filled_bytes_, bytes};
  }

  void AddFromRoom(size_t bytes) {
    const Bytes part = Room(bytes);
    filled_bytes_ += bytes;
    if (!parts_.empty() && std::to_address(parts_.back().end()) == part.data()) {
      parts_.back() = {parts_.back().data(), parts_.back().size() + bytes};
    } else {
      parts_.push_back(part);
    }
  }

  void Add(Bytes bytes, Buffer buffer) {
    parts_.push_back(bytes);
    buffers_->push_back(std::move(buffer));
  }

  Outbound After(const v1::ReadResponse& response) && {
    return Encode(response, std::move(parts_), std::move(buffers_));
  }

 private:
  std::shared_ptr<std::vector<Buffer>> buffers_ = std::make_shared<std::vector<Buffer>>();
  Buffer common_;
  size_t filled_bytes_ = 0;
  std::vector<Bytes> parts_;
};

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
    Payload payload;
    int64_t wanted_bytes = 0;
    for (const v1::PieceRead& asked : request.reads()) {
      ASSIGN_OR_RETURN(const PieceRead read, FromProto(asked));
      wanted_bytes += read.wanted_bytes;
      RETURN_IF_ERROR(CheckLimit("bytes in a request", wanted_bytes, kMaxFrameBytes));
      RETURN_IF_ERROR(Answer(read, payload, *response.add_results()));
    }
    response_ = std::move(payload).After(response);
    return absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override {
    finished_ = true;
    return absl::OkStatus();
  }

 private:
  absl::Status Answer(const PieceRead& read, Payload& payload, v1::ReadResult& result) {
    ASSIGN_OR_RETURN(const PackId pack, PackId::Decode(read.pack_id));
    const absl::StatusOr<PieceForm> sent = Produce(pack, read, payload);
    if (absl::IsNotFound(sent.status()) || absl::IsDataLoss(sent.status())) {
      result.set_outcome(absl::IsNotFound(sent.status()) ? v1::READ_OUTCOME_MISSING
                                                         : v1::READ_OUTCOME_DAMAGED);
      if (reported_.insert(pack).second) {
        context_.roles.link->ReportDamage(project_, pack, read.offset_bytes);
      }
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(sent.status());
    result.set_outcome(v1::READ_OUTCOME_OK);
    ToProto(*sent, result.mutable_sent());
    context_.roles.metrics.sent_bytes += sent->length_bytes;
    return absl::OkStatus();
  }

  // Adds what is to be sent to `payload`. What was saved compressed travels compressed.
  absl::StatusOr<PieceForm> Produce(PackId id, const PieceRead& read, Payload& payload) {
    ASSIGN_OR_RETURN(const ReadableFile* pack, Open(id));
    const bool compress = may_compress_ && read.form.codec != Codec::kNone;
    if (!read.region && (compress || read.form.codec == Codec::kNone)) {
      RETURN_IF_ERROR(AddAsStored(id, *pack, read, payload));
      return read.form;
    }
    const MutableBytes out = payload.Room(read.wanted_bytes);
    RETURN_IF_ERROR(ReadElements(*pack, read, reader_, out));
    PieceForm form{static_cast<uint32_t>(out.size()),
                   read.region ? Digest::Of(out) : read.form.digest};
    const Buffer room = compress ? TakeFrameBuffer() : nullptr;
    const Bytes encoded =
        compress ? Compress(reader_.word_bytes(), out, {room.get(), kPieceBytes}) : Bytes();
    if (!encoded.empty()) {
      CopyBytes(encoded, out.data());
      form = {static_cast<uint32_t>(encoded.size()), form.digest, Codec::kSplitZstd,
              form.decoded_bytes};
    }
    payload.AddFromRoom(form.length_bytes);
    return form;
  }

  absl::Status AddAsStored(PackId id, const ReadableFile& pack, const PieceRead& read,
                           Payload& payload) const {
    if (context_.roles.read_history.NoteRead(id, read.offset_bytes, read.form.length_bytes)) {
      const Buffer buffer = TakeFrameBuffer();
      if (const auto stored =
              ReadStoredPieceDirect(pack, read.offset_bytes, read.form, buffer.get())) {
        payload.Add(*stored, buffer);
        return absl::OkStatus();
      }
    }
    RETURN_IF_ERROR(
        ReadStoredPiece(pack, read.offset_bytes, read.form, payload.Room(read.form.length_bytes)));
    payload.AddFromRoom(read.form.length_bytes);
    return absl::OkStatus();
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

Method LendPackMethod() { return Unary(LendPack, Traffic::kLoad); }

}  // namespace shardkeep::server
