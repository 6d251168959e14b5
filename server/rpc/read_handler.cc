// DataService.Read: checks whole stored pieces, and sends only the elements that are wanted.
#include <set>

#include "common/status.h"
#include "common/strided.h"
#include "common/validate.h"
#include "proto/convert.h"
#include "server/rpc/methods.h"
#include "server/storage/blob_names.h"
#include "server/store.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep {
namespace {

constexpr size_t kMaxOpenPacks = 16;

// A PieceRead that makes sense.
struct CheckedRead {
  PackId pack;
  int64_t offset_bytes = 0;
  size_t length_bytes = 0;
  Digest digest;
  size_t wanted_bytes = 0;
  // The rest is for a part of a piece.
  std::optional<Box> region;
  Dims piece_sizes;
  int64_t element_bytes = 0;
};

absl::StatusOr<CheckedRead> Check(const v1::PieceRead& asked) {
  CheckedRead read;
  ASSIGN_OR_RETURN(read.pack, PackId::Decode(asked.pack_id()));
  ASSIGN_OR_RETURN(read.digest, Digest::Decode(asked.piece().digest()));
  RETURN_IF_ERROR(ValidateCodec(asked.piece().codec()));
  RETURN_IF_ERROR(CheckLimit("bytes in a pack", asked.offset_bytes(), kMaxPackBytes));
  RETURN_IF_ERROR(CheckLimit("bytes in a piece", asked.piece().length_bytes(), kPieceBytes));
  read.offset_bytes = asked.offset_bytes();
  read.wanted_bytes = read.length_bytes = asked.piece().length_bytes();
  if (!asked.has_region()) return read;

  read.region = FromProto(asked.region());
  read.piece_sizes.assign(asked.piece_sizes().begin(), asked.piece_sizes().end());
  ASSIGN_OR_RETURN(const int64_t elements, TensorBytes(read.piece_sizes, 1));
  RETURN_IF_ERROR(ValidateBox(*read.region, read.piece_sizes));
  if (read.region->empty() || read.length_bytes == 0 || read.length_bytes % elements != 0) {
    return InvalidArgument("a read's region and sizes do not fit its piece");
  }
  read.element_bytes = read.length_bytes / elements;
  read.wanted_bytes = read.region->elements() * read.element_bytes;
  return read;
}

class ReadHandler final : public Handler {
 public:
  explicit ReadHandler(CallContext context)
      : context_(std::move(context)), store_(context_.store) {}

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

    v1::ReadResponse response;
    const std::shared_ptr<std::byte[]> payload = TakeFrameBuffer();
    size_t filled_bytes = 0;
    for (const v1::PieceRead& asked : request.reads()) {
      ASSIGN_OR_RETURN(const CheckedRead read, Check(asked));
      RETURN_IF_ERROR(
          CheckLimit("bytes in a request", filled_bytes + read.wanted_bytes, kMaxFrameBytes));
      v1::ReadResult& result = *response.add_results();
      RETURN_IF_ERROR(Answer(read, {payload.get() + filled_bytes, read.wanted_bytes}, result));
      filled_bytes += result.sent().length_bytes();
    }
    store_.metrics.sent_bytes += filled_bytes;
    response_ = Encode(response, {Bytes(payload.get(), filled_bytes)}, payload);
    return absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override {
    finished_ = true;
    return absl::OkStatus();
  }

 private:
  absl::Status Answer(const CheckedRead& read, MutableBytes out, v1::ReadResult& result) {
    const absl::Status status = read.region ? ReadPart(read, out) : ReadWhole(read, out);
    if (absl::IsNotFound(status) || absl::IsDataLoss(status)) {
      result.set_outcome(absl::IsNotFound(status) ? v1::READ_OUTCOME_MISSING
                                                  : v1::READ_OUTCOME_DAMAGED);
      return RecordDamage(read.pack);
    }
    RETURN_IF_ERROR(status);
    result.set_outcome(v1::READ_OUTCOME_OK);
    result.mutable_sent()->set_length_bytes(out.size());
    const Digest digest = read.region ? Digest::Of(out) : read.digest;
    result.mutable_sent()->mutable_digest()->assign(digest.encoded());
    return absl::OkStatus();
  }

  absl::Status ReadWhole(const CheckedRead& read, MutableBytes out) {
    auto pack = packs_.find(read.pack);
    if (pack == packs_.end()) {
      ASSIGN_OR_RETURN(auto file, store_.blobs->Open(PackName(project_, read.pack)));
      if (packs_.size() == kMaxOpenPacks) packs_.clear();
      pack = packs_.emplace(read.pack, std::move(file)).first;
    }
    return ReadPiece(*pack->second, read.offset_bytes, read.digest, out);
  }

  // Consecutive reads often want parts of one piece.
  absl::Status ReadPart(const CheckedRead& read, MutableBytes out) {
    if (!scratch_) scratch_ = TakeFrameBuffer();
    const Place place{read.pack, read.offset_bytes, read.length_bytes, read.digest};
    if (in_scratch_ != place) {
      in_scratch_.reset();
      RETURN_IF_ERROR(ReadWhole(read, {scratch_.get(), read.length_bytes}));
      in_scratch_ = place;
    }
    Strides(read.piece_sizes, read.element_bytes).Gather(scratch_.get(), *read.region, out.data());
    return absl::OkStatus();
  }

  // The request's word is not taken for it: the pack is checked against its own index.
  absl::Status RecordDamage(PackId pack) {
    if (!inspected_.insert(pack).second) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> record, store_.catalog.FindPack(pack));
    if (record && record->project() == project_) store_.inspector.InspectLive(pack).IgnoreError();
    return absl::OkStatus();
  }

  using Place = std::tuple<PackId, int64_t, size_t, Digest>;

  const CallContext context_;
  Store& store_;
  std::string project_;
  std::map<PackId, std::unique_ptr<ReadableFile>> packs_;
  std::set<PackId> inspected_;
  std::shared_ptr<std::byte[]> scratch_;
  std::optional<Place> in_scratch_;
  std::optional<Outbound> response_;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<Handler> MakeReadHandler(CallContext context) {
  return std::make_unique<ReadHandler>(std::move(context));
}

}  // namespace shardkeep
