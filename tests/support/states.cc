#include "tests/support/states.h"

#include <thread>

#include "common/text.h"
#include "server/catalog/piece_finder.h"
#include "server/store/store.h"
#include "tests/support/boxes.h"

namespace shardkeep::server {

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << DTypeName(tensor.dtype) << ShapeToString(tensor.shape) << " #"
             << Hex(Digest::Of(AsBytes(tensor.bytes)).encoded().substr(1, 4));
}

Tensor Noise(uint64_t seed, int64_t bytes) {
  Random random(seed);
  return {DType::kUint8, {bytes}, RandomBytes(random, bytes)};
}

State NoisyState(const std::vector<uint64_t>& seeds, int64_t bytes) {
  State state;
  for (const uint64_t seed : seeds)
    state.emplace(fmt::format("t{}", state.size()), Noise(seed, bytes));
  return state;
}

std::vector<SaveEntry> Whole(const State& state) {
  std::vector<SaveEntry> entries;
  for (const auto& [key, tensor] : state) {
    entries.push_back(SaveEntry::Tensor(key, tensor.dtype, tensor.shape, tensor.bytes.data()));
  }
  return entries;
}

std::vector<SaveEntry> RowsOf(const State& state, int rank, int world_size) {
  std::vector<SaveEntry> entries = Whole(state);
  for (SaveEntry& entry : entries) {
    const std::string& bytes = state.at(entry.entry.key).bytes;
    SaveShard& shard = entry.shards[0];
    const int64_t rows = shard.box.sizes[0];
    shard.box.offsets[0] = rows * rank / world_size;
    shard.box.sizes[0] = rows * (rank + 1) / world_size - shard.box.offsets[0];
    shard.data = bytes.data() + std::ssize(bytes) / rows * shard.box.offsets[0];
  }
  return entries;
}

absl::StatusOr<State> ReadState(Checkpoint& checkpoint) {
  State state;
  std::vector<LoadTarget> targets;
  for (const StoredEntry& stored : checkpoint.entries()) {
    const Entry& entry = stored.entry;
    const Box box = Box::Whole(entry.shape);
    Tensor& tensor = state[entry.key] = {entry.dtype, entry.shape};
    tensor.bytes.resize(box.elements() * ElementBytes(entry.dtype));
    targets.push_back({entry.key, entry.dtype, entry.shape, box, tensor.bytes.data()});
    targets.back().owner = stored.owner;
  }
  RETURN_IF_ERROR(checkpoint.Load(targets).status());
  return state;
}

absl::StatusOr<State> ReadState(const Client& client, const std::string& name,
                                const Member& member) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint, client.Open(name, {member}));
  return ReadState(*checkpoint);
}

absl::StatusOr<State> ReadState(Store& store, const std::string& name) {
  ASSIGN_OR_RETURN(const OpenedCheckpoint opened,
                   store.contents.Open(*CheckpointName::Parse(name)));
  const Manifest& manifest = *opened.manifest;
  PieceFinder finder(store.contents.packs(), ProjectOf(name));
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  State state;
  for (const LayoutEntry& stored : manifest.layout().entries()) {
    Tensor& tensor = state[stored.entry.key] = {stored.entry.dtype, stored.entry.shape};
    for (uint32_t i = 0; i < stored.shard_count; ++i) {
      for (const Piece& piece : manifest.PiecesOf(stored.first_shard + i)) {
        ASSIGN_OR_RETURN(const Bytes bytes, finder.Read(piece, {scratch.get(), kPieceBytes}));
        tensor.bytes += AsText(bytes);
      }
    }
  }
  return state;
}

absl::StatusOr<std::vector<std::string>> AllNames(Store& store) {
  std::vector<std::string> names;
  RETURN_IF_ERROR(store.catalog.ForEachCheckpoint("", [&](const v1::Checkpoint& checkpoint) {
    names.push_back(checkpoint.name());
    return true;
  }));
  return names;
}

absl::StatusOr<States> ReadAll(Store& store) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, AllNames(store));
  States states;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(states[name], ReadState(store, name));
    ASSIGN_OR_RETURN(const CheckpointName parsed, CheckpointName::Parse(name));
    ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, store.catalog.Get(parsed));
    for (const auto& [label, value] : checkpoint.labels())
      states[fmt::format("{} {}", name, label)] = {{value, {}}};
    for (const std::string& tag : checkpoint.tags()) {
      const std::string tag_name = fmt::format("{}/{}", parsed.run(), tag);
      ASSIGN_OR_RETURN(states[tag_name], ReadState(store, tag_name));
    }
  }
  return states;
}

std::vector<absl::Status> OnRanks(int world_size, const std::function<absl::Status(int)>& run) {
  std::vector<absl::Status> statuses(world_size);
  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    threads.emplace_back([&, rank] { statuses[rank] = run(rank); });
  }
  threads.clear();
  return statuses;
}

}  // namespace shardkeep::server
