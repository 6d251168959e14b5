// The steps of a save that touch the store. They are slow, so no lock of the save is held for them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/base/metrics.h"
#include "server/catalog/checkpoints.h"
#include "server/catalog/inspector.h"
#include "server/save/assignment.h"

namespace shardkeep::server {

// What the ranks of a save must agree on.
struct SaveTerms {
  SaveId id{};
  CheckpointName name;
  std::string job;
  int world_size = 0;
  bool overwrite = false;
  std::optional<int64_t> step;
  std::optional<CheckpointName> base;
  // False for a rank that comes only to say why it cannot save. Its options may be the reason.
  bool has_options = true;
};

// What a rank says about the checkpoint. As in v1::JoinSave.
struct SaveNotes {
  // Adds what a higher rank says, where these say nothing.
  void FillFrom(const SaveNotes& other);

  std::map<std::string, std::string> labels;
  std::string parent;
  uint64_t original_id = 0;
  bool fills_gap = false;
};

// What the ranks have brought by the end, each list by rank.
struct SaveHarvest {
  std::shared_ptr<const SavePlan> plan;
  uint64_t seen_version = 0;
  std::vector<std::shared_ptr<const RankReport>> reports;
  std::vector<uint64_t> request_ids;
  SaveNotes notes;
};

struct SaveOutcome {
  v1::Checkpoint checkpoint;
  std::vector<std::string> differing_keys;
};

// Thread-safe.
struct SaveSteps {
  struct Conclusion {
    // If any rank has more to do, nothing was committed.
    std::map<int, std::shared_ptr<const RankPlan>> more_work;
    SaveOutcome outcome;
  };

  absl::StatusOr<std::shared_ptr<const SavePlan>> Plan(
      const SaveTerms& terms, std::span<const std::shared_ptr<const KnownPlan>> locals) const;

  // The packs are durable already. This makes the manifest durable, and then the log record.
  absl::StatusOr<Conclusion> Conclude(const SaveTerms& terms, const SaveHarvest& harvest) const;

  const Catalog& catalog;
  PlanCache& plans;
  ContentIndex& contents;
  Checkpoints& checkpoints;
  Inspector& inspector;
  Metrics& metrics;
};

}  // namespace shardkeep::server
