// What operators do: copy, label, tag, pin, retain, collect, verify and watch.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/client.h"
#include "shardkeep/retention.h"

namespace shardkeep {

struct RetentionResult {
  // The first 1,000, oldest first.
  std::vector<std::string> deleted_names;
  int64_t deleted = 0;
  int64_t deleted_bytes = 0;
  int64_t kept = 0;
};

// What a sync did to one checkpoint of the destination.
enum class SyncChange : uint8_t {
  kCopied,
  // It was there, and took the source's labels, tags or place in the order.
  kUpdated,
  // It is old enough for the destination's retention to have deleted it, and was not sent.
  kPassedOver,
};

struct SyncOptions {
  CallOptions call = {};
  // Replace a checkpoint that has the same name and other contents.
  bool overwrite = false;
  // As in SaveOptions.
  bool compress = false;
  // Go on copying the run's commits until the call is cancelled or fails.
  bool follow = false;
  // Called on the calling thread, with the checkpoint as the destination now has it, or as the
  // source has one that was passed over.
  std::function<void(SyncChange, const CheckpointInfo&)> on_change = {};
};

struct CollectResult {
  int64_t freed_bytes = 0;
  int64_t deleted_packs = 0;
  // The live bytes that compaction rewrote.
  int64_t moved_bytes = 0;
  // If not zero, nothing was done: the server has just started, and this much remains of the time
  // that interrupted saves and loads have to come back.
  absl::Duration wait;
};

// A checkpoint that cannot be loaded whole.
struct Damage {
  std::string name;
  // The first 100 of `key_count`. None if the manifest itself is lost.
  std::vector<std::string> keys;
  int64_t key_count = 0;
  std::string problem;
};

struct VerifyResult {
  int64_t checkpoints = 0;
  int64_t verified_bytes = 0;
  // Includes checkpoints outside the scope that share a damaged piece with one inside.
  std::vector<Damage> damage;
};

struct TensorStats {
  std::string key;
  // For a per-rank tensor, whose copy this is.
  std::optional<int> owner;
  // Of the finite numbers; for complex ones, of their magnitudes. Unset if there are none, or if
  // the dtype is raw bits or packed integers.
  std::optional<double> min;
  std::optional<double> max;
  std::optional<double> mean;
  int64_t nans = 0;
  int64_t infinities = 0;
};

struct RankProgress {
  int rank = 0;
  int64_t done_bytes = 0;
  int64_t total_bytes = 0;
  bool connected = false;
};

// An open save or load.
struct Operation {
  // A load is always in kLoading, and a save never is.
  enum class Phase : uint8_t { kJoining = 1, kPlanning, kWriting, kCommitting, kLoading };

  uint64_t id = 0;
  std::string name;
  std::string job;
  Phase phase = Phase::kJoining;
  int world_size = 0;
  absl::Duration age;
  // Since any rank made progress.
  absl::Duration idle;
  // The ranks that have joined, and those that a save is waiting for. At most 65,536 of each.
  std::vector<RankProgress> ranks;
  std::vector<int> waiting_for;
};

// Sizes and counts are 0 unless the caller may read every project.
struct ServerStatus {
  std::string version;
  absl::Time start_time;
  // Why the server has stopped writing. Empty if it has not.
  std::string read_only_reason;
  int64_t capacity_bytes = 0;
  int64_t free_bytes = 0;
  int64_t checkpoints = 0;
  int64_t logical_bytes = 0;
  // The part of `logical_bytes` that did not have to be stored, through reuse or compression.
  int64_t reused_bytes = 0;
  // With what has not been collected yet.
  int64_t pack_bytes = 0;
  int64_t damaged_pieces = 0;
  std::vector<Operation> operations;
  // HOST:PORT of each that has registered.
  std::vector<std::string> data_servers;
  // Each connection takes a descriptor. The limit is 0 if the server is too old to say.
  int64_t open_descriptors = 0;
  int64_t descriptor_limit = 0;
  // Since its start, for lack of descriptors.
  int64_t refused_connections = 0;
};

// Thread-safe and cheap to copy. A change that returns OK survives power loss.
class Admin {
 public:
  explicit Admin(const Client& client) : connection_(client.connection_) {}

  // Gives the contents of RUN/NAME or RUN/latest a second name in the same project, moving no
  // bytes. The copy keeps the step and labels, is not pinned, and becomes its run's latest.
  absl::StatusOr<CheckpointInfo> Copy(std::string_view source, std::string_view destination,
                                      bool overwrite = false, const CallOptions& call = {}) const;

  // A pinned checkpoint is safe from deletion, overwriting and retention. Accepts RUN/latest.
  absl::StatusOr<CheckpointInfo> SetPinned(std::string_view name, bool pinned,
                                           const CallOptions& call = {}) const;

  // Sets labels, and removes those that have no value. The version and the order stay as they are.
  // Given the `version` that was scored, it fails if the name has been overwritten since.
  absl::StatusOr<CheckpointInfo> Label(
      std::string_view name, const std::map<std::string, std::optional<std::string>>& labels,
      const CallOptions& call = {}, uint64_t version = 0) const;

  // Makes RUN/TAG mean this checkpoint, in one step. A tagged checkpoint is as safe as a pinned
  // one.
  absl::StatusOr<CheckpointInfo> Tag(std::string_view name, std::string_view tag,
                                     const CallOptions& call = {}) const;
  // Removes RUN/TAG, and describes the checkpoint that had it.
  absl::StatusOr<CheckpointInfo> Untag(std::string_view tag, const CallOptions& call = {}) const;

  // Gives another server what it lacks of a run or a checkpoint: contents, order, labels and tags.
  // It removes nothing there. The bytes pass through this process, in bounded memory.
  absl::Status Sync(std::string_view source, const Client& to, std::string_view destination,
                    const SyncOptions& options = {}) const;

  // Applies the policy now and after each commit. The run need not exist yet.
  absl::StatusOr<RetentionResult> SetRetention(std::string_view run, const Retention& retention,
                                               bool dry_run = false,
                                               const CallOptions& call = {}) const;
  absl::StatusOr<Retention> GetRetention(std::string_view run, const CallOptions& call = {}) const;

  // Reclaims space now, in every project.
  absl::StatusOr<CollectResult> Collect(bool dry_run = false, const CallOptions& call = {}) const;

  // Reads every byte of the checkpoint, or else the run, that `scope` names. Empty means every
  // project that the caller may read. Finding damage is not an error.
  absl::StatusOr<VerifyResult> Verify(std::string_view scope, const CallOptions& call = {}) const;

  // Computed at the server. Keys that are not tensors are passed over, and no keys means all.
  absl::StatusOr<std::vector<TensorStats>> Stats(std::string_view name,
                                                 std::span<const std::string> keys = {},
                                                 const CallOptions& call = {}) const;

  absl::StatusOr<ServerStatus> Status(const CallOptions& call = {}) const;

  // Ends an open save or load with ABORTED on every rank.
  absl::Status Abort(uint64_t operation_id, const CallOptions& call = {}) const;

 private:
  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace shardkeep
