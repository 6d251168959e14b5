#include "server/save/build_manifest.h"

#include <algorithm>
#include <optional>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"

namespace shardkeep::server {
namespace {

constexpr size_t kMaxDifferingKeys = 100;

using Reports = std::span<const std::shared_ptr<const RankReport>>;

// The pieces of a shard in a rank's report. The lists are numbered by rank.
using Source = PieceList::Run;

constexpr uint32_t kNoRank = UINT32_MAX;

// The ranks that hold the same data for a shard.
struct Copy {
  std::vector<int> ranks;
  uint32_t first_local = 0;           // The shard's number in the plan of the first of them.
  std::optional<Source> source = {};  // Unset until one of them has written it.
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

Source SourceOf(Reports reports, uint32_t rank, size_t position) {
  const std::vector<uint32_t>& starts = reports[rank]->starts;
  return {rank, starts[position], starts[position + 1] - starts[position]};
}

std::optional<Source> WrittenBy(Reports reports, int rank, uint32_t local) {
  const std::vector<ShardRef>& write = reports[rank]->shards->write;
  const auto found = std::ranges::lower_bound(write, local, {}, &ShardRef::local);
  if (found == write.end() || found->local != local) return std::nullopt;
  return SourceOf(reports, rank, found - write.begin());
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
    if (!copy.source) copy.source = WrittenBy(reports, rank, ref.local);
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
  const Layout& layout = *plan.layout;
  std::vector<const PieceList*> lists;
  std::vector<Source> sources(layout.shard_count(), {kNoRank, 0, 0});  // By part.
  for (uint32_t rank = 0; rank < reports.size(); ++rank) {
    lists.push_back(&reports[rank]->pieces);
    const std::vector<ShardRef>& write = reports[rank]->shards->write;
    for (size_t i = 0; i < write.size(); ++i) sources[write[i].shard] = SourceOf(reports, rank, i);
  }
  for (const auto& [shard, all] : copies) {
    sources[shard] = all.front().source.value();
    for (const Copy& copy : std::span(all).subspan(1)) sources.push_back(copy.source.value());
  }
  CHECK(std::ranges::count(sources, kNoRank, &Source::list) == 0);

  auto manifest =
      std::make_shared<Manifest>(plan.layout, kPieceBytes, PieceList::Gather(lists, sources));
  const auto add_part = [&](uint32_t shard, std::span<const int> ranks) {
    const RankReport& report = *reports[sources[manifest->part_count()].list];
    const bool is_tensor = layout.EntryOf(shard).kind == EntryKind::kTensor;
    CHECK(manifest->AddPart(shard, is_tensor ? 0 : report.value_lengths.at(shard), ranks));
  };
  for (uint32_t shard = 0; shard < layout.shard_count(); ++shard) add_part(shard, {});
  for (const auto& [shard, all] : copies) {
    for (const Copy& copy : std::span(all).subspan(1)) add_part(shard, copy.ranks);
  }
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
      if (copy.source) continue;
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
