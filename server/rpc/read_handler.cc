// DataService.Read and LendPack: the wanted elements of stored pieces.
#include <set>

#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "server/cluster/catalog_link.h"
#include "server/load/piece_source.h"
#include "server/load/shared_deltas.h"
#include "server/rpc/methods.h"
#include "server/rpc/simple_calls.h"
#include "server/storage/blob_names.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/piece_read.h"
#include "transport/same_host.h"

namespace shardkeep::server {
namespace {

class ReadHandler final : public Handler {
 public:
  explicit ReadHandler(CallContext context) : context_(std::move(context)) {}

  Step Poll() override {
    if (response_) return *std::exchange(response_, std::nullopt);
    return finished_ ? Step(absl::OkStatus()) : Wait();
  }

  absl::Status OnRequest(const Inbound& frame) override {
    google::protobuf::Arena arena;
    auto& request = *google::protobuf::Arena::CreateMessage<v1::ReadRequest>(&arena);
    RETURN_IF_ERROR(Decode(frame, &request).status());
    RETURN_IF_ERROR(context_.caller.Require(Right::kRead, request.project()));
    RETURN_IF_ERROR(ValidateProject(request.project()));
    const Roles& roles = context_.roles;
    if (!source_) {
      source_.emplace(roles.blobs, roles.read_history, roles.checked_pieces, request.project());
    }
    if (source_->project() != request.project()) {
      return InvalidArgument("a stream reads from one project");
    }
    int64_t reads = request.reads_size();
    for (const v1::PieceRead& asked : request.reads()) reads += asked.held().parts_size();
    RETURN_IF_ERROR(CheckLimit("reads in a request", reads, kMaxFramePieces));
    RETURN_IF_ERROR(Expect(request));
    const PieceSource::Terms terms{
        .compressed = std::ranges::count(request.accepted_codecs(), v1::CODEC_SPLIT_ZSTD) > 0,
        .unchecked = request.unchecked(),
        .files = context_.takes_files};

    auto& response = *google::protobuf::Arena::CreateMessage<v1::ReadResponse>(&arena);
    ReplyPayload payload;
    int64_t wanted_bytes = 0;
    for (const v1::PieceRead& asked : request.reads()) {
      ASSIGN_OR_RETURN(const PieceRead read, FromProto(asked));
      wanted_bytes += read.wanted_bytes;
      RETURN_IF_ERROR(CheckLimit("bytes in a request", wanted_bytes, kMaxFrameBytes));
      RETURN_IF_ERROR(Answer(asked, read, terms, payload, *response.add_results()));
    }
    response.set_others_waiting(context_.lane.has_queue());
    response_ = std::move(payload).After(response);
    return absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override {
    finished_ = true;
    return absl::OkStatus();
  }

 private:
  absl::Status Expect(const v1::ReadRequest& request) {
    RETURN_IF_ERROR(CheckLimit("reads in a request", request.upcoming_size(), kMaxFramePieces));
    for (const v1::PackRange& range : request.upcoming()) {
      ASSIGN_OR_RETURN(const PackId pack, PackId::Decode(range.pack_id()));
      RETURN_IF_ERROR(CheckLimit("bytes in a pack", range.offset_bytes(), kMaxPackBytes));
      RETURN_IF_ERROR(CheckLimit("bytes in a pack", range.length_bytes(), kMaxPackBytes));
      source_->Expect(pack, static_cast<int64_t>(range.offset_bytes()), range.length_bytes());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<PieceForm> Produce(PackId pack, const v1::PieceRead& asked, const PieceRead& read,
                                    const PieceSource::Terms& terms, ReplyPayload& payload,
                                    v1::ReadResult& result) {
    std::shared_ptr<const DeltaAnswer> answer;
    if (asked.has_held() && terms.compressed) {
      ASSIGN_OR_RETURN(answer,
                       context_.roles.deltas.Get(asked, read, *source_, context_.roles.metrics));
    }
    if (!answer) return source_->Produce(pack, read, terms, payload);
    payload.Add(AsBytes(answer->bytes), answer);
    if (answer->is_delta) result.set_delta_bytes(answer->bytes.size());
    return answer->form;
  }

  absl::Status Answer(const v1::PieceRead& asked, const PieceRead& read,
                      const PieceSource::Terms& terms, ReplyPayload& payload,
                      v1::ReadResult& result) {
    ASSIGN_OR_RETURN(const PackId pack, PackId::Decode(read.pack_id));
    const absl::StatusOr<PieceForm> sent = Produce(pack, asked, read, terms, payload, result);
    if (absl::IsNotFound(sent.status()) || absl::IsDataLoss(sent.status())) {
      result.set_outcome(absl::IsNotFound(sent.status()) ? v1::READ_OUTCOME_MISSING
                                                         : v1::READ_OUTCOME_DAMAGED);
      if (reported_.insert(pack).second) {
        context_.roles.link->ReportDamage(source_->project(), pack, read.offset_bytes);
      }
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(sent.status());
    result.set_outcome(v1::READ_OUTCOME_OK);
    ToProto(*sent, result.mutable_sent());
    context_.roles.metrics.sent_bytes +=
        result.delta_bytes() > 0 ? result.delta_bytes() : sent->length_bytes;
    return absl::OkStatus();
  }

  const CallContext context_;
  std::optional<PieceSource> source_;
  std::set<PackId> reported_;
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
