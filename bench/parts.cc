// Times the parts that Python cannot reach alone. Prints seconds, with spaces between.
// Usage: bench-parts planner RANKS | rendezvous RANKS ADDRESS | codec BF16_FILE
#include <deque>
#include <fstream>
#include <iostream>

#include "bench/stopwatch.h"
#include "client/rpc/identity.h"
#include "client/rpc/stream.h"
#include "common/codec.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/planner/reconcile.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

constexpr uint32_t kTensors = 1000;

// Each rank holds four rows of every tensor. Equal lists of entries are shared, as in the server.
std::vector<LocalPlan> Plans(int ranks) {
  auto entries = std::make_shared<std::vector<Entry>>();
  for (uint32_t i = 0; i < kTensors; ++i) {
    entries->push_back({.key = fmt::format("model.layers.{}.weight", i),
                        .dtype = DType::kBfloat16,
                        .shape = {4 * ranks, 4096}});
  }
  std::vector<LocalPlan> plans(ranks, {entries});
  for (int rank = 0; rank < ranks; ++rank) {
    for (uint32_t i = 0; i < kTensors; ++i) plans[rank].shards.Add(i, {{4 * rank, 0}, {4, 4096}});
  }
  return plans;
}

void Planner(int ranks) {
  const std::vector<LocalPlan> plans = Plans(ranks);
  std::vector<const LocalPlan*> pointers(ranks);
  std::ranges::transform(plans, pointers.begin(), [](const LocalPlan& plan) { return &plan; });
  absl::StatusOr<GlobalPlan> global;
  std::cout << Seconds([&] { global = Reconcile(pointers); });
  CHECK(global.ok());
}

v1::SaveRequest PlanMessage(const LocalPlan& plan) {
  v1::SaveRequest request;
  v1::PlanPage& page = *request.mutable_plan();
  for (const Entry& entry : *plan.entries) ToProto(entry, page.add_entries());
  for (const EntryBox shard : plan.shards.All()) {
    page.add_shards()->set_entry(shard.entry);
    ToProto(shard.box, page.mutable_shards()->rbegin()->mutable_box());
  }
  page.set_last(true);
  return request;
}

// From the first rank's call until the last has its assignment: with whole plans, and then with
// their fingerprints.
void Rendezvous(int ranks, const std::string& address) {
  const std::vector<LocalPlan> plans = Plans(ranks);
  const std::shared_ptr<internal::Connection> connection = *internal::Connection::Create({address});
  const CallOptions options;
  internal::CallMonitor monitor(*connection, options);
  const internal::Tick patient = [] { return absl::OkStatus(); };
  const std::string job = std::to_string(RandomId());
  std::vector<std::string> fingerprints(ranks);
  for (int call = 0; call < 2; ++call) {
    std::deque<internal::Stream> streams;
    std::cout << ' ' << Seconds([&] {
      for (int rank = 0; rank < ranks; ++rank) {
        v1::SaveRequest request;
        v1::JoinSave& join = *request.mutable_join();
        join.set_name(job + "/plan");
        join.set_request_id(1);
        join.set_plan_fingerprint(fingerprints[rank]);
        CHECK(internal::Identify({job, "", rank, ranks}, "save", join.name(), join.mutable_member())
                  .ok());
        internal::Stream& stream =
            streams.emplace_back(monitor, internal::Purpose::kControl, "PlanningService/Save");
        CHECK(stream.Send(Encode(request), patient).ok());
        if (call == 0) CHECK(stream.Send(Encode(PlanMessage(plans[rank])), patient).ok());
      }
      for (int rank = 0; rank < ranks; ++rank) {
        v1::SaveResponse reply;
        do {
          CHECK(streams[rank].Receive(&reply, patient).ok());
        } while (reply.has_waiting());
        CHECK(reply.assignment().last() && reply.assignment().write_size() == kTensors);
        fingerprints[rank] = reply.assignment().plan_fingerprint();
      }
    });
    v1::SaveRequest failure;
    failure.set_failure("only the plan was wanted");
    streams[0].Farewell(failure);
  }
}

// On one core: the seconds to compress, the seconds to decode and check, and the size left.
void TimeCodec(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string piece(kPieceBytes, '\0');
  std::string room = piece;
  std::string decoded = piece;
  double compressing = 0;
  double decoding = 0;
  size_t stored_bytes = 0;
  while (file.read(piece.data(), kPieceBytes)) {
    Bytes stored;
    compressing += Seconds([&] { stored = Compress(2, AsBytes(piece), AsMutableBytes(room)); });
    const PieceForm form{static_cast<uint32_t>(stored.size()), Digest::Of(AsBytes(piece)),
                         Codec::kSplitZstd, kPieceBytes};
    decoding += Seconds([&] { CHECK(DecodePiece(form, stored, AsMutableBytes(decoded)).ok()); });
    stored_bytes += stored.size();
  }
  std::cout << compressing << ' ' << decoding << ' ' << stored_bytes;
}

}  // namespace
}  // namespace shardkeep::server

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 2 && words[0] == "planner") {
    shardkeep::server::Planner(std::stoi(words[1]));
  } else if (words.size() == 3 && words[0] == "rendezvous") {
    shardkeep::server::Rendezvous(std::stoi(words[1]), words[2]);
  } else if (words.size() == 2 && words[0] == "codec") {
    shardkeep::server::TimeCodec(words[1]);
  } else {
    return 2;
  }
}
