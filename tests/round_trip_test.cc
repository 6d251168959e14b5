// What is loaded equals what was saved, however either side is sharded.
#include <deque>
#include <filesystem>
#include <fstream>

#include "server/store/store.h"
#include "tests/support/boxes.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using absl::StatusCode;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

// Random bytes, except that the top of each element varies little.
Tensor Weights(Random& random, DType dtype, const Dims& shape) {
  const size_t element_bytes = ElementBytes(dtype);
  std::string bytes = RandomBytes(random, Box::Whole(shape).elements() * element_bytes);
  for (size_t top = element_bytes - 1; top < bytes.size(); top += element_bytes)
    bytes[top] &= '\x81';
  return {dtype, shape, std::move(bytes)};
}

State RandomState(Random& random) {
  State state;
  for (int i = random.Between(1, 8); i > 0; --i) {
    const DType dtype = *DTypeFromNumber(random.Between(1, static_cast<int>(DType::kBcomplex32)));
    // Now and then, one of several pieces.
    state[fmt::format("key {}", i)] = random.OneIn(60)
                                          ? Weights(random, DType::kComplex128, {2, 400, 400})
                                          : Weights(random, dtype, RandomShape(random));
  }
  return state;
}

std::string SliceOf(const Tensor& tensor, const Box& box) {
  return Slice(tensor.bytes, tensor.shape, ElementBytes(tensor.dtype), box);
}

// Each tile goes to a random rank, and some tensors to several as replicas.
std::vector<std::vector<SaveEntry>> Scatter(const State& state, int world_size, Random& random,
                                            std::deque<std::string>& memory) {
  std::vector<std::vector<SaveEntry>> ranks(world_size);
  for (const auto& [key, tensor] : state) {
    const SaveEntry entry{{.key = key, .dtype = tensor.dtype, .shape = tensor.shape}};
    std::map<int, SaveEntry> held;
    const int replicas = random.OneIn(3) ? random.Between(1, world_size) : 1;
    for (const Box& box : RandomTiling(random, tensor.shape)) {
      const SaveShard shard{box, memory.emplace_back(SliceOf(tensor, box)).data()};
      for (int first = random.Between(0, world_size - 1), i = 0; i < replicas; ++i) {
        held.try_emplace((first + i) % world_size, entry).first->second.shards.push_back(shard);
      }
    }
    for (auto& [rank, its] : held) ranks[rank].push_back(std::move(its));
  }
  return ranks;
}

absl::Status LoadRandomBoxes(Checkpoint& checkpoint, const State& state, Random random) {
  std::deque<std::string> memory;
  std::vector<LoadTarget> targets;
  int64_t wanted_bytes = 0;
  for (const auto& [key, tensor] : state) {
    for (const Box& box : RandomTiling(random, tensor.shape)) {
      memory.emplace_back(box.elements() * ElementBytes(tensor.dtype), '?');
      targets.push_back({key, tensor.dtype, tensor.shape, box, memory.back().data()});
      wanted_bytes += std::ssize(memory.back());
    }
  }
  ASSIGN_OR_RETURN(const LoadResult loaded, checkpoint.Load(targets));
  EXPECT_LE(loaded.received_bytes, wanted_bytes);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (memory[i] == SliceOf(state.at(targets[i].key), targets[i].box)) continue;
    return absl::InternalError(targets[i].key + targets[i].box.ToString() + " is wrong");
  }
  return absl::OkStatus();
}

enum class Path { kSameHost, kDirect, kGrpc };

class RoundTrip : public testing::Test {
 protected:
  explicit RoundTrip(Path path = Path::kSameHost)
      : server_({.listen = {.same_host = path == Path::kSameHost, .direct = path != Path::kGrpc}}) {
  }

  // Each rank's state comes from `held`.
  std::vector<SaveResult> SaveOnRanks(const std::string& name, int world_size,
                                      const std::function<std::vector<SaveEntry>(int)>& held) {
    std::vector<SaveResult> results(world_size);
    EXPECT_THAT(OnRanks(world_size,
                        [&](int rank) {
                          const SaveOptions options{.member = {job_, "", rank, world_size},
                                                    .compress = compress_};
                          ASSIGN_OR_RETURN(results[rank], client_.Save(name, held(rank), options));
                          return absl::OkStatus();
                        }),
                Each(absl::OkStatus()));
    return results;
  }

  TestServer server_;
  const Client& client_ = server_.client();
  std::string job_ = "job";
  bool compress_ = false;
};

// The parameters say which way bytes travel, and whether to compress.
class AnyPath : public RoundTrip, public testing::WithParamInterface<std::tuple<Path, bool>> {
 protected:
  AnyPath() : RoundTrip(std::get<0>(GetParam())) { compress_ = std::get<1>(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(Each, AnyPath,
                         testing::Combine(testing::Values(Path::kSameHost, Path::kDirect,
                                                          Path::kGrpc),
                                          testing::Bool()));

TEST_P(AnyPath, AnyShardingLoadsAsAnyOther) {
  ForSeeds(40, [&](Random& random) {
    const State state = RandomState(random);
    const int savers = random.Between(1, 6);
    const int loaders = random.Between(1, 4);
    const uint64_t seed = random.Next();
    std::deque<std::string> memory;
    const auto held = Scatter(state, savers, random, memory);
    job_ = std::to_string(seed);
    SaveOnRanks("run/" + job_, savers, [&](int rank) { return held[rank]; });
    EXPECT_THAT(OnRanks(loaders,
                        [&](int rank) {
                          ASSIGN_OR_RETURN(const auto checkpoint,
                                           client_.Open("run/latest", {{job_, "", rank, loaders}}));
                          return LoadRandomBoxes(*checkpoint, state, Random(seed + rank));
                        }),
                Each(absl::OkStatus()));
  });
}

TEST_P(AnyPath, IsTheOneAskedFor) {
  const bool same_host = std::get<0>(GetParam()) == Path::kSameHost;
  Random random(1);
  const State state = {{"w", Weights(random, DType::kBfloat16, {5000, 4001})},
                       {"noise", Noise(1, kMiB)}};
  const int64_t bytes = std::ssize(state.at("w").bytes) + kMiB;
  const SaveResult saved = Must(server_.Save("run/1", state, {.compress = compress_}));
  EXPECT_EQ(saved.sent_bytes, saved.checkpoint.stored_bytes);
  EXPECT_EQ(saved.sent_bytes < bytes * 3 / 4, compress_);
  EXPECT_EQ(Must(server_.Save("run/2", state, {.compress = !compress_})).sent_bytes, 0);
  EXPECT_EQ(Must(server_.Read("run/2")), state);
  const Metrics& metrics = *server_.store().metrics;
  EXPECT_EQ(metrics.direct_calls > 0, std::get<0>(GetParam()) != Path::kGrpc);
  EXPECT_EQ(metrics.window_bytes, same_host ? saved.sent_bytes : 0);
  EXPECT_EQ(metrics.sent_bytes, same_host ? 0 : saved.sent_bytes);
  EXPECT_THAT(Must(server_.admin().Verify("")).damage, IsEmpty());

  // Compaction keeps each piece as it is.
  State changed = state;
  for (size_t at = 0; at < 20 * kMiB; at += kMiB) changed["w"].bytes[at] ^= 1;
  Must(server_.Save("run/3", changed, {.compress = compress_}));
  ASSERT_OK(client_.Delete("run/1"));
  ASSERT_OK(client_.Delete("run/2"));
  server_.CollectAll();
  EXPECT_GT(metrics.compacted_bytes, 0);
  EXPECT_EQ(Must(server_.Read("run/3")), changed);
}

TEST_P(AnyPath, AFlippedBitInAPackIsAnErrorThatNamesTheKey) {
  Random random(1);
  const State state = {{"w", Weights(random, DType::kFloat32, {100, 100})}};
  Must(server_.Save("run/a", state, {.compress = compress_}));
  const std::string pack = Must(server_.store().blobs->List("packs"))[0].name;
  std::fstream file(server_.directory() + "/" + pack);
  const int byte = file.seekg(20'000).get();
  file.seekp(20'000).put(static_cast<char>(byte ^ 1)).flush();
  EXPECT_THAT(server_.Read("run/a"), Fails(Reason::kDamaged, "'w' fails its checksum"));
  EXPECT_EQ(Must(server_.admin().Status()).damaged_pieces, 1);
}

// As when a checkpoint with two tensors is loaded into a model that has tied them.
TEST_P(AnyPath, TargetsThatShareMemoryAreNotTakenForDamage) {
  const State state = NoisyState({1, 2, 3, 4, 5, 6, 7, 8}, kPieceBytes);
  Must(server_.Save("run/a", state));
  std::string shared(kPieceBytes, '\0');
  std::vector<LoadTarget> targets;
  for (const auto& [key, tensor] : state) {
    targets.push_back({.key = key,
                       .dtype = tensor.dtype,
                       .shape = tensor.shape,
                       .box = Box::Whole(tensor.shape),
                       .data = shared.data()});
  }
  for (int i = 0; i < 10; ++i) EXPECT_OK(Must(client_.Open("run/a"))->Load(targets));
  EXPECT_EQ(Must(server_.admin().Status()).damaged_pieces, 0);
}

TEST_P(AnyPath, APackThatIsCutShortIsAnErrorThatNamesTheKey) {
  Must(server_.Save("run/a", {{"w", Noise(1, 500'000)}}, {.compress = compress_}));
  const std::string pack = Must(server_.store().blobs->List("packs"))[0].name;
  std::filesystem::resize_file(server_.directory() + "/" + pack, 100'000);
  EXPECT_THAT(server_.Read("run/a"), Fails(Reason::kDamaged, "'w'"));
}

TEST_F(RoundTrip, LongPlansAndListingsTravelInPages) {
  State state;
  for (int i = 0; i < 40'000; ++i)
    state[fmt::format("{:0>80}", i)] = {DType::kUint8, {1}, {static_cast<char>(i)}};
  Must(server_.Save("run/1", state));
  EXPECT_EQ(Must(server_.Save("run/2", state)).sent_bytes, 0);
  server_.Restart();
  EXPECT_TRUE(Must(server_.Read("run/2")) == state);
}

TEST_F(RoundTrip, StridedMemoryIsSavedAndFilled) {
  const std::vector<int16_t> transposed = {1, 4, 2, 5, 3, 6};
  const Box box = Box::Whole({2, 3});
  const std::vector<SaveEntry> entries = {
      {{.key = "w", .dtype = DType::kInt16, .shape = {2, 3}}, {{box, transposed.data(), {2, 4}}}}};
  Must(client_.Save("run/a", entries));
  std::vector<int16_t> reversed(6);
  const std::vector<LoadTarget> targets = {
      {"w", DType::kInt16, {2, 3}, box, &reversed[5], {-6, -2}}};
  Must(Must(client_.Open("run/a"))->Load(targets));
  EXPECT_THAT(reversed, ElementsAre(6, 5, 4, 3, 2, 1));
}

TEST_F(RoundTrip, MismatchesAreReportedTogetherBeforeAnythingIsTouched) {
  Must(server_.Save("run/a", NoisyState({1, 2, 3}, 4)));
  std::string memory(16, '?');
  const std::vector<LoadTarget> targets = {
      {"t0", DType::kUint8, {4}, Box::Whole({4}), memory.data()},
      {"t1", DType::kInt8, {4}, Box::Whole({4}), memory.data()},
      {"t2", DType::kUint8, {5}, Box::Whole({5}), memory.data()},
      {"t3", DType::kUint8, {4}, Box::Whole({4}), memory.data()}};
  const absl::Status status = Must(client_.Open("run/a"))->Load(targets).status();
  EXPECT_THAT(status, Fails(Reason::kStateMismatch, "t3"));
  EXPECT_THAT(GetErrorInfo(status).keys, testing::UnorderedElementsAre("t1", "t2", "t3"));
  EXPECT_EQ(memory, std::string(16, '?'));
}

TEST_F(RoundTrip, OnlyChangedPiecesAreSent) {
  State state = NoisyState({1, 2}, 3 * kPieceBytes);
  Must(server_.Save("p/run/1", state));
  state["t1"].bytes[kPieceBytes + 5] ^= 1;
  const SaveResult second = Must(server_.Save("p/run/2", state));
  EXPECT_EQ(second.sent_bytes, kPieceBytes);
  EXPECT_EQ(second.checkpoint.stored_bytes, kPieceBytes);
  EXPECT_EQ(Must(server_.Read("p/run/2")), state);
  EXPECT_EQ(Must(server_.Save("p/fork/1", state, {.base = "p/run/2"})).sent_bytes, 0);
  EXPECT_THAT(server_.Save("q/1", state, {.base = "p/run/2"}),
              Fails(StatusCode::kInvalidArgument, "another project"));
}

TEST_F(RoundTrip, OnlyARankWhosePlanChangedSendsItAgain) {
  const State state = NoisyState({1});
  const auto cached = [&](const std::string& name, bool extra) {
    std::vector<bool> answers;
    for (const SaveResult& result : SaveOnRanks(name, 3, [&](int rank) {
           std::vector<SaveEntry> entries = RowsOf(state, rank, 3);
           if (extra && rank == 1) entries.push_back(SaveEntry::Value("note", "text"));
           return entries;
         })) {
      answers.push_back(result.plan_cached);
    }
    return answers;
  };
  EXPECT_THAT(cached("run/1", false), Each(false));
  EXPECT_THAT(cached("run/2", false), Each(true));
  EXPECT_THAT(cached("run/3", true), ElementsAre(true, false, true));
  EXPECT_EQ(Must(server_.Read("run/3")).at("note").bytes, "text");
}

TEST_F(RoundTrip, ANewDtypeIsNotMistakenForTheKnownPlan) {
  State state = {{"w", {DType::kBfloat16, {2}, "abcd"}}};
  Must(server_.Save("run/1", state));
  state["w"].dtype = DType::kFloat16;
  EXPECT_FALSE(Must(server_.Save("run/2", state)).plan_cached);
  EXPECT_EQ(Must(server_.Read("run/2")), state);
}

TEST_F(RoundTrip, SmallReplicasThatDifferAreAllKept) {
  const std::vector<std::string> held = {"zero", "one!", "zero", "three"};
  const auto results = SaveOnRanks("run/a", 4, [&](int rank) {
    return std::vector{SaveEntry::Value("same", "x"), SaveEntry::Value("rng", held[rank])};
  });
  EXPECT_THAT(results[2].differing_keys, ElementsAre("rng"));
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(Must(ReadState(client_, "run/a", {job_, "", rank, 4})).at("rng").bytes, held[rank]);
  }
  EXPECT_EQ(Must(ReadState(client_, "run/a", {"next", "", 1, 2})).at("rng").bytes, "zero");
}

TEST_F(RoundTrip, PerRankKeysAreCountedAndListedOnce) {
  const std::vector<State> held = {NoisyState({1, 2}, 10), NoisyState({3, 4}, 20)};
  SaveOnRanks("run/a", 2, [&](int rank) {
    std::vector<SaveEntry> entries = Whole(held[rank]);
    for (SaveEntry& entry : entries) entry.entry.per_rank = true;
    return entries;
  });
  EXPECT_EQ(Must(client_.Get("run/a")).entries, 2);
  EXPECT_EQ(Must(client_.Open("run/a"))->entries().size(), 2);
  EXPECT_EQ(Must(client_.Open("run/a", {.all_ranks = true}))->entries().size(), 4);
  EXPECT_EQ(Must(ReadState(client_, "run/a", {job_, "", 1, 2})), held[1]);
}

TEST_F(RoundTrip, TiedTensorsAreStoredOnce) {
  const State state = NoisyState({1, 1});
  std::vector<SaveEntry> entries = Whole(state);
  entries[1].entry.tied_to = "t0";
  EXPECT_EQ(Must(client_.Save("run/a", entries)).sent_bytes, 1000);
  EXPECT_EQ(Must(server_.Read("run/a")), state);
}

TEST_F(RoundTrip, LatestFollowsCommitOrderAndListsComeInPages) {
  Must(server_.Save("run/step-900", NoisyState({1})));
  for (int i = 0; i < 1010; ++i)
    Must(server_.admin().Copy("run/step-900", fmt::format("run/c{}", i)));
  Must(server_.Save("run/step-800", NoisyState({2})));
  EXPECT_EQ(Must(client_.Get("run/latest")).step, 800);
  const std::vector<CheckpointInfo> listed = Must(client_.List("run"));
  EXPECT_EQ(listed.size(), 1012);
  EXPECT_TRUE(std::ranges::is_sorted(listed, {}, &CheckpointInfo::version));
  EXPECT_THAT(Must(client_.List("ru")), IsEmpty());
  EXPECT_THAT(client_.Get("none/latest"), Fails(StatusCode::kNotFound, "none"));
}

}  // namespace
}  // namespace shardkeep::server
