#include "server/save/build_manifest.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"

namespace shardkeep::server {
namespace {

constexpr size_t kMaxDifferingKeys = 100;

using Reports = std::span<const std::shared_ptr<const RankReport>>;

// A part of a rank's report.
struct Source {
  int rank = -1;
  uint32_t part = 0;

  bool is_set() const { return rank >= 0; }
};

// The ranks that hold the same data for a shard.
struct Copy {
  std::vector<int> ranks;
  uint32_t first_local = 0;  // The shard's number in the plan of the first of them.
  Source source;             // Unset until one of them has written it.
};

template <typename Visit>
void ForEachReplica(Reports reports, const Visit& visit) {
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const RankReport& report = *reports[rank];
    for (size_t i = 0; i < report.replica_digests.size(); ++i) {
      visit(rank, report.shards->compare[i], report.replica_digests[i]);
    }
  }
}

Source WrittenBy(Reports reports, int rank, uint32_t local) {
  const std::vector<ShardRef>& write = reports[rank]->shards->write;
  const auto found = std::ranges::lower_bound(write, local, {}, &ShardRef::local);
  if (found == write.end() || found->local != local) return {};
  return {rank, static_cast<uint32_t>(found - write.begin())};
}

// By shard, for those whose replicas differ. The lowest rank's copy comes first.
std::map<uint32_t, std::vector<Copy>> FindCopies(const Layout& layout, Reports reports) {
  std::vector<const Digest*> first(layout.shard_count());
  std::vector<bool> differs(first.size());
  ForEachReplica(reports, [&](int, ShardRef ref, const Digest& digest) {
    if (first[ref.shard] == nullptr) first[ref.shard] = &digest;
    if (*first[ref.shard] != digest) differs[ref.shard] = true;
  });

  std::map<uint32_t, std::vector<Copy>> copies;
  absl::flat_hash_map<std::pair<uint32_t, std::string_view>, size_t> positions;
  ForEachReplica(reports, [&](int rank, ShardRef ref, const Digest& digest) {
    if (!differs[ref.shard]) return;
    std::vector<Copy>& all = copies[ref.shard];
    const auto [position, is_new] =
        positions.try_emplace({ref.shard, digest.encoded()}, all.size());
    if (is_new) all.push_back({.first_local = ref.local});
    Copy& copy = all[position->second];
    copy.ranks.push_back(rank);
    if (!copy.source.is_set()) copy.source = WrittenBy(reports, rank, ref.local);
  });
  return copies;
}

absl::Status CheckMayDiffer(const Layout& layout, uint32_t shard, const std::vector<Copy>& copies) {
  const Entry& entry = layout.EntryOf(shard);
  if (KeepsDifferingReplicas(entry)) return absl::OkStatus();
  return Error({Reason::kReplicasDiffer, {entry.key}, {copies[0].ranks[0], copies[1].ranks[0]}},
               "{}: {} and {} hold different data for {}; if pipeline stages share this key, give "
               "each its own, and if it is per-rank state, declare it so",
               Quote(entry.key), DescribeRanks(copies[0].ranks), DescribeRanks(copies[1].ranks),
               layout.shard(shard).box.ToString());
}

std::vector<std::string> UnevenKeys(const Layout& layout) {
  std::vector<std::string> keys;
  for (uint32_t id = 0; id < layout.entries().size() && keys.size() < kMaxDifferingKeys; ++id) {
    const LayoutEntry& stored = layout.entries()[id];
    if (stored.is_uneven() && layout.IsFirstOfKey(id)) keys.push_back(stored.entry.key);
  }
  return keys;
}

std::shared_ptr<Manifest> MakeManifest(const GlobalPlan& plan, Reports reports,
                                       const std::map<uint32_t, std::vector<Copy>>& copies) {
  std::vector<Source> sources(plan.layout->shard_count());
  size_t most_pieces = 0;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const RankReport& report = *reports[rank];
    most_pieces += report.pieces.size();
    for (uint32_t i = 0; i < report.parts.size(); ++i)
      sources[report.shards->write[i].shard] = {rank, i};
  }
  for (const auto& [shard, all] : copies) sources[shard] = all.front().source;
  const auto for_each_part = [&](const auto& visit) {
    for (uint32_t shard = 0; shard < sources.size(); ++shard) visit(shard, sources[shard], {});
    for (const auto& [shard, all] : copies) {
      for (const Copy& copy : std::span(all).subspan(1)) visit(shard, copy.source, copy.ranks);
    }
  };

  PieceList pieces;
  pieces.Reserve(most_pieces);
  for_each_part([&](uint32_t, Source source, std::span<const int>) {
    CHECK(source.is_set());
    const RankReport& report = *reports[source.rank];
    for (const Piece& piece : report.PiecesOf(report.parts[source.part])) pieces.Add(piece);
  });
  auto manifest = std::make_shared<Manifest>(plan.layout, kPieceBytes, std::move(pieces));
  for_each_part([&](uint32_t shard, Source source, std::span<const int> ranks) {
    const bool is_tensor = plan.layout->EntryOf(shard).kind == EntryKind::kTensor;
    const int64_t length_bytes =
        is_tensor ? 0 : reports[source.rank]->parts[source.part].length_bytes;
    CHECK(manifest->AddPart(shard, length_bytes, ranks));
  });
  return manifest;
}

}  // namespace

absl::StatusOr<Assembly> BuildManifest(const GlobalPlan& plan, Reports reports) {
  const std::map<uint32_t, std::vector<Copy>> copies = FindCopies(*plan.layout, reports);
  Assembly assembly;
  assembly.differing_keys = UnevenKeys(*plan.layout);
  std::map<int, RankPlan> more;
  for (const auto& [shard, all] : copies) {
    RETURN_IF_ERROR(CheckMayDiffer(*plan.layout, shard, all));
    const std::string& key = plan.layout->EntryOf(shard).key;
    std::vector<std::string>& keys = assembly.differing_keys;
    if (keys.size() < kMaxDifferingKeys && (keys.empty() || keys.back() != key))
      keys.push_back(key);
    for (const Copy& copy : all) {
      if (copy.source.is_set()) continue;
      const int rank = copy.ranks.front();
      RankPlan& task = more.try_emplace(rank, *reports[rank]->shards).first->second;
      task.write.push_back({copy.first_local, shard});
    }
  }
  for (auto& [rank, task] : more) {
    std::ranges::sort(task.write, {}, &ShardRef::local);
    assembly.more_work[rank] = std::make_shared<const RankPlan>(std::move(task));
  }
  if (more.empty()) {
    assembly.manifest = MakeManifest(plan, reports, copies);
    RETURN_IF_ERROR(CheckLimit("pieces", assembly.manifest->pieces().size(), kMaxPieces));
  }
  return assembly;
}

}  // namespace shardkeep::server
