#include "client/load/read_plan.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/tiling.h"
#include "common/validate.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep::internal {
namespace {

// The server orders the reads of one batch by pack, so a batch is as large as a message can be.
constexpr size_t kWantsBytes = 3 * kMiB;

bool CanBePatched(const LoadTarget& target) {
  return !target.is_blank && (!target.deliver || target.fetch);
}

absl::Status BadPlan(const LoadTarget& target) {
  return Error(absl::StatusCode::kInternal, "the server's plan does not fill {} exactly",
               Quote(target.key));
}

}  // namespace

absl::Status ReadPlan::Ask(const Tick& tick) {
  auto& request = *google::protobuf::Arena::CreateMessage<v1::LoadRequest>(&arena_);
  request.mutable_wants()->set_streamed(true);
  size_t count = 0;
  for (size_t bytes = 0; count < unasked_.size() && bytes < kWantsBytes; ++count) {
    v1::Want& want = *request.mutable_wants()->add_wants();
    want.set_entry_id(ids_[targets_.size() - unasked_.size() + count]);
    ToProto(unasked_[count].box, want.mutable_box());
    want.set_held(wants_deltas_ && CanBePatched(unasked_[count]));
    bytes += want.ByteSizeLong() + 3;
  }
  asked_ = std::exchange(unasked_, unasked_.subspan(count)).first(count);
  return session_.Send(Encode(request), tick);
}

absl::Status ReadPlan::ReceivePage(const Tick& tick) {
  if (asked_.empty()) RETURN_IF_ERROR(Ask(tick));
  auto& reply = *google::protobuf::Arena::CreateMessage<v1::LoadResponse>(&arena_);
  RETURN_IF_ERROR(session_.Receive(&reply, tick));
  monitor_.Alive();
  v1::ReadPlanPage& page = *reply.mutable_plan();
  for (v1::PlannedRead& planned : *page.mutable_reads()) {
    if (planned.want() >= asked_.size()) return BadPlan(asked_.front());
    const LoadTarget& target = asked_[planned.want()];
    const Box box = FromProto(planned.box());
    if (!ValidateBox(box, target.shape).ok() || box.empty() || !target.box.Contains(box)) {
      return BadPlan(target);
    }
    if (planned.read().has_held() && !CanBePatched(target)) return BadPlan(target);
    reads_.push_back({&target, box.RelativeTo(target.box), planned.mutable_read()});
    if (reads_.back().LengthBytes() > kPieceBytes) return BadPlan(target);
  }
  if (page.data_servers_size() > 0) {
    data_servers_.assign(page.data_servers().begin(), page.data_servers().end());
    direct_ = page.direct();
    is_streamed_ |= !page.last();
  }
  if (page.last()) asked_ = {};
  return is_whole() ? CheckCoverage() : absl::OkStatus();
}

// No target may be left partly unfilled, whatever the server says.
absl::Status ReadPlan::CheckCoverage() const {
  std::vector<absl::InlinedVector<const Box*, 2>> by_target(targets_.size());
  for (const PlannedRead& read : reads_)
    by_target[read.target - targets_.data()].push_back(&read.region);
  for (const LoadTarget& target : targets_) {
    const std::span<const Box*> regions = by_target[&target - targets_.data()];
    if (regions.size() == 1 && regions[0]->sizes == target.box.sizes) continue;
    if (regions.empty() && target.box.empty()) continue;
    std::ranges::sort(regions, [](const Box* a, const Box* b) { return TileOrder(*a, *b); });
    ASSIGN_OR_RETURN(const auto fault, FindTilingFault(target.box.sizes, regions));
    if (fault) return BadPlan(target);
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::internal
