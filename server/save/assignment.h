// What one rank is asked to write, and the checking of its answer.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/catalog/content_index.h"
#include "server/planner/plan_cache.h"

namespace shardkeep::v1 {
class AssignmentPage;
class ReportPage;
}  // namespace shardkeep::v1

namespace shardkeep::server {

// What all the ranks of a planned save share.
struct SavePlan {
  bool BaseHasSameLayout() const {
    return base && base->manifest->stored_layout().sha256 == global->layout_sha256;
  }

  SaveId id{};
  std::string project;
  std::shared_ptr<const ReadyPlan> global;
  // The checkpoint whose unchanged pieces are reused.
  std::optional<LeasedManifest> base;
};

struct Task {
  std::shared_ptr<const SavePlan> save;
  int rank = 0;
  std::shared_ptr<const RankPlan> shards;
};

// A task's checked outcome. Every piece in it is durable and has the right length.
struct RankReport {
  std::shared_ptr<const RankPlan> shards;
  PieceList pieces;
  // The first piece of each of shards->write, and then the end.
  std::vector<uint32_t> starts = {0};
  // By shard, for the values and files.
  absl::flat_hash_map<uint32_t, int64_t> value_lengths = {};
  std::vector<Digest> replica_digests;  // One for each of shards->compare.
  std::vector<v1::PackRecord> new_packs;
  int64_t stored_bytes = 0;
};

// Use it from one thread.
class Assignment {
 public:
  // `lost_packs` are those of an earlier answer to the same task.
  static absl::StatusOr<Assignment> Make(const Catalog& catalog, Task task,
                                         std::vector<PackId> lost_packs = {});

  const Task& task() const { return task_; }

  // Has the pages say where the known pieces are stored.
  void ListKnownPlaces(PackIndexes& packs) { base_packs_ = &packs; }
  bool sent() const { return sent_; }
  void NextPage(v1::AssignmentPage* page);

  absl::Status AddReport(const v1::ReportPage& page);

  // After the last page. Gives nothing if the report names packs that are not there.
  absl::StatusOr<std::optional<RankReport>> Check(const Catalog& catalog, ContentIndex& contents);
  const std::vector<PackId>& lost_packs() const { return lost_packs_; }

 private:
  // A piece of the base with the same key and box as one of ours.
  struct Known {
    uint32_t local_shard;
    uint32_t index;
    uint32_t length_bytes;
    uint32_t base_piece;
  };
  struct Reported {
    uint32_t local_shard;
    Digest digest;
    std::optional<PieceId> id;  // Unset for a known piece.
  };
  using Packs = std::map<PackId, std::shared_ptr<const PackIndex>>;

  explicit Assignment(Task task) : task_(std::move(task)) {}

  void AddKnown(ShardRef ref, const Manifest& base);
  void AddKnownOfSameLayout(ShardRef ref, const Manifest& base);
  absl::Status DropDamaged(const Catalog& catalog);
  Piece PieceOf(const Known& known) const {
    return task_.save->base->manifest->pieces()[known.base_piece];
  }
  void AddPlaces(std::span<const Known> known, v1::AssignmentPage* page) const;
  absl::StatusOr<Packs> ReadPacks(const Catalog& catalog, ContentIndex& contents);
  absl::StatusOr<RankReport> MatchReport(const Packs& packs) const;

  Task task_;
  std::vector<Known> known_;  // In the order of the report.
  std::vector<PackId> lost_packs_;
  PackIndexes* base_packs_ = nullptr;
  size_t items_sent_ = 0;
  bool sent_ = false;
  std::vector<Reported> reported_;
  std::vector<std::pair<uint32_t, int64_t>> value_lengths_;
  std::vector<Digest> replica_digests_;
};

}  // namespace shardkeep::server
