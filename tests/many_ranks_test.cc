// A save by more ranks than the server has threads. One thread here plays them all, over gRPC.
#include <deque>

#include "client/rpc/identity.h"
#include "client/rpc/stream.h"
#include "client/save/held_state.h"
#include "client/save/upload.h"
#include "shardkeep/v1/planning.pb.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

constexpr int kRanks = 1024;

class Rank {
 public:
  Rank(internal::Connection& connection, const State& state, int rank)
      : entries_(RowsOf(state, rank, kRanks)),
        held_(Must(internal::HeldState::Describe(entries_))),
        monitor_(connection, call_),
        session_(monitor_, internal::Purpose::kControl, "PlanningService/Save") {
    v1::SaveRequest request;
    request.mutable_join()->set_name("run/wide");
    request.mutable_join()->set_request_id(1);
    EXPECT_OK(internal::Identify({"job", "", rank, kRanks}, "save", "run/wide",
                                 request.mutable_join()->mutable_member()));
    EXPECT_OK(Send(request));
    v1::PlanPage& plan = *request.mutable_plan();
    for (const SaveEntry& entry : entries_) {
      v1::PlanShard& shard = *plan.add_shards();
      shard.set_entry(plan.entries_size());
      ToProto(entry.shards[0].box, shard.mutable_box());
      ToProto(entry.entry, plan.add_entries());
    }
    plan.set_last(true);
    EXPECT_OK(Send(request));
  }

  absl::Status Write() {
    ASSIGN_OR_RETURN(const v1::SaveResponse reply, Receive());
    internal::Upload upload(held_, monitor_, /*compress=*/false);
    RETURN_IF_ERROR(upload.Fulfil(reply.assignment(), [] { return absl::OkStatus(); }));
    return upload.Report(reply.assignment(), [&](const auto& page) { return Send(page); });
  }

  absl::StatusOr<v1::SaveResponse> Receive() {
    v1::SaveResponse reply;
    do {
      RETURN_IF_ERROR(session_.Receive(&reply, monitor_.tick()));
    } while (reply.has_waiting());
    return reply;
  }

 private:
  absl::Status Send(const v1::SaveRequest& request) {
    return session_.Send(Encode(request), monitor_.tick());
  }

  const CallOptions call_;
  const std::vector<SaveEntry> entries_;
  const internal::HeldState held_;
  internal::CallMonitor monitor_;
  internal::Stream session_;
};

TEST(ManyRanks, WaitWithoutHoldingAThreadAndAllCommit) {
  const TestServer server;
  const State state = NoisyState({1, 2, 3}, kRanks * 100);
  const std::shared_ptr<internal::Connection> connection =
      Must(internal::Connection::Create({server.address()}));
  std::deque<Rank> ranks;
  for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(*connection, state, rank);
  for (Rank& rank : ranks) ASSERT_OK(rank.Write());
  for (Rank& rank : ranks) {
    ASSERT_EQ(Must(rank.Receive()).committed().checkpoint().world_size(), kRanks);
  }
  EXPECT_EQ(Must(server.Read("run/wide")), state);
}

}  // namespace
}  // namespace shardkeep::server
