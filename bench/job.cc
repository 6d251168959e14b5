// A large job's saves and loads, with all their RPCs and a connection for each rank.
// Usage: bench-job ADDRESS SAVING_RANKS TENSORS ROW_BYTES SAVES LOADING_RANKS
//
// Prints each phase's name and seconds as it ends. The ranks go through a save's phases together,
// and what they compute by themselves is done beforehand, since in a real job each has a CPU of its
// own.
#include <algorithm>
#include <deque>
#include <iostream>

#include "bench/stopwatch.h"
#include "client/rpc/identity.h"
#include "client/rpc/stream.h"
#include "client/save/upload.h"
#include "common/parallel.h"
#include "common/status.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep::internal {
namespace {

constexpr int64_t kRowsPerSaver = 3;
constexpr int kShapes = 32;
constexpr size_t kThreads = 4;

void Must(const absl::Status& status) {
  if (!status.ok()) std::cerr << status << '\n';
  CHECK(status.ok());
}

struct Job {
  int64_t RowBytes(int tensor) const { return least_row_bytes + tensor % kShapes; }
  Entry EntryOf(int tensor) const {
    return {.key = fmt::format("model.layers.{}.weight", tensor),
            .shape = {kRowsPerSaver * savers, RowBytes(tensor)}};
  }
  Box BoxOf(int tensor, int rank, int ranks) const {
    const int64_t first = kRowsPerSaver * savers * rank / ranks;
    return {{first, 0}, {kRowsPerSaver * savers * (rank + 1) / ranks - first, RowBytes(tensor)}};
  }
  // A rank's shards, end to end. Every byte changes from step to step.
  std::string Contents(int rank, int ranks, int step) const {
    std::string bytes;
    for (int tensor = 0; tensor < tensors; ++tensor) {
      const Box box = BoxOf(tensor, rank, ranks);
      for (int64_t row = box.offsets[0]; row < box.end(0); ++row) {
        bytes.append(RowBytes(tensor), static_cast<char>((row * 31 + tensor) % 251 + step));
      }
    }
    return bytes;
  }

  std::string address;
  int savers;
  int tensors;
  int64_t least_row_bytes;
};

class Saver {
 public:
  Saver(const Job& job, int rank)
      : job_(job), rank_(rank), connection_(*Connection::Create({job.address})) {
    bytes_ = job.Contents(rank, job.savers, 0);
    const char* data = bytes_.data();
    for (int tensor = 0; tensor < job.tensors; ++tensor) {
      const Box box = job.BoxOf(tensor, rank, job.savers);
      entries_.push_back(
          {job.EntryOf(tensor), {{box, std::exchange(data, data + box.elements())}}});
    }
    state_ = *HeldState::Describe(entries_);
    v1::SaveRequest request;
    v1::PlanPage& page = *request.mutable_plan();
    for (const Entry& entry : *state_->plan().entries) ToProto(entry, page.add_entries());
    for (const EntryBox shard : state_->plan().shards.All()) {
      v1::PlanShard& out = *page.add_shards();
      out.set_entry(shard.entry);
      ToProto(shard.box, out.mutable_box());
    }
    page.set_last(true);
    plan_ = Encode(request);
  }

  void Train(int step) {
    std::ranges::copy(job_.Contents(rank_, job_.savers, step), bytes_.begin());
  }

  void Join(const std::string& name) {
    v1::SaveRequest request;
    v1::JoinSave& join = *request.mutable_join();
    join.set_name(name);
    join.set_request_id(RandomId());
    join.set_plan_fingerprint(assignment_.plan_fingerprint());
    Must(Identify({"job", "", rank_, job_.savers}, "save", name, join.mutable_member()));
    monitor_.Alive();
    session_.emplace(monitor_, Purpose::kControl, "PlanningService/Save");
    Must(session_->Send(Encode(request), monitor_.tick()));
    if (join.plan_fingerprint().empty()) Must(session_->Send(plan_, monitor_.tick()));
  }

  void AwaitAssignment() {
    assignment_ = std::move(*Next().mutable_assignment());
    CHECK(assignment_.last() && assignment_.write_size() == job_.tensors);
  }

  void Write() {
    Upload upload(*state_, monitor_, /*compress=*/false);
    Must(upload.Fulfil(assignment_, absl::OkStatus));
    CHECK(upload.sent_bytes() == std::ssize(bytes_));
    Must(upload.Report(assignment_, [&](const v1::SaveRequest& page) {
      report_.push_back(Encode(page));
      return absl::OkStatus();
    }));
  }

  void Report() {
    for (Outbound& page : std::exchange(report_, {}))
      Must(session_->Send(std::move(page), monitor_.tick()));
  }

  void AwaitCommit() {
    CHECK(Next().has_committed());
    session_.reset();
  }

 private:
  v1::SaveResponse Next() {
    for (v1::SaveResponse reply;; monitor_.Alive()) {
      Must(session_->Receive(&reply, monitor_.tick()));
      if (!reply.has_waiting()) return reply;
    }
  }

  const Job& job_;
  const int rank_;
  const std::shared_ptr<Connection> connection_;
  const CallOptions options_;
  CallMonitor monitor_{*connection_, options_, "job"};
  std::string bytes_;
  std::vector<SaveEntry> entries_;
  std::optional<HeldState> state_;
  Outbound plan_;
  std::optional<Stream> session_;
  v1::AssignmentPage assignment_;
  std::vector<Outbound> report_;
};

void Phase(std::string_view name, const std::function<void()>& work) {
  const double seconds = Seconds(work);
  std::cout << name << ' ' << seconds << '\n' << std::flush;
}

void OnRanks(size_t ranks, const std::function<void(size_t rank)>& work) {
  Must(ParallelFor(ranks, kThreads, [&](size_t rank) {
    work(rank);
    return absl::OkStatus();
  }));
}

void Save(const Job& job, int saves) {
  std::deque<Saver> savers;
  for (int rank = 0; rank < job.savers; ++rank) savers.emplace_back(job, rank);
  const auto each = [&](const std::function<void(Saver&)>& step) {
    OnRanks(savers.size(), [&](size_t rank) { step(savers[rank]); });
  };
  for (int step = 1; step <= saves; ++step) {
    each([&](Saver& saver) { saver.Train(step); });
    Phase("plan", [&] {
      each([&](Saver& saver) { saver.Join(fmt::format("job/{}", step)); });
      each(&Saver::AwaitAssignment);
    });
    Phase("write", [&] { each(&Saver::Write); });
    Phase("commit", [&] {
      each(&Saver::Report);
      each(&Saver::AwaitCommit);
    });
  }
}

void Load(const Job& job, int rank, int ranks, int step) {
  const std::string expected = job.Contents(rank, ranks, step);
  std::string bytes(expected.size(), '\0');
  std::vector<LoadTarget> targets;
  char* data = bytes.data();
  for (int tensor = 0; tensor < job.tensors; ++tensor) {
    const Entry entry = job.EntryOf(tensor);
    const Box box = job.BoxOf(tensor, rank, ranks);
    targets.push_back({.key = entry.key,
                       .dtype = entry.dtype,
                       .shape = entry.shape,
                       .box = box,
                       .data = std::exchange(data, data + box.elements())});
  }
  const auto opened =
      Client::Create({job.address})->Open("job/latest", {{"next", "", rank, ranks}});
  Must(opened.status());
  Must((*opened)->Load(targets).status());
  CHECK(bytes == expected);
}

void Run(const std::vector<std::string>& words) {
  const Job job{words[0], std::stoi(words[1]), std::stoi(words[2]), std::stoi(words[3])};
  const int saves = std::stoi(words[4]);
  const int loaders = std::stoi(words[5]);
  Save(job, saves);
  Phase("load", [&] {
    OnRanks(loaders, [&](size_t rank) { Load(job, static_cast<int>(rank), loaders, saves); });
  });
}

}  // namespace
}  // namespace shardkeep::internal

int main(int argc, char** argv) {
  if (argc != 7) return 2;
  shardkeep::internal::Run({argv + 1, argv + argc});
}
