// The Shardkeep client: saves and loads one rank's share of a checkpoint.
//
// Calls block. They retry broken connections and server restarts with backoff until their timeout
// passes without progress. <shardkeep/error.h> describes their failures.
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

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "shardkeep/error.h"
#include "shardkeep/state.h"

namespace shardkeep {

// Who makes a call. The ranks of a group meet at the server on (name, job, group, call). The
// default is a call made by one rank alone.
struct Member {
  // Shared by the ranks of a job. May be empty only for a world size of 1.
  std::string job;
  // Tells apart the groups of one job that save or load separately.
  std::string group;
  int rank = 0;
  int world_size = 1;
  // How many calls of this kind this rank has made on this name before, and a random id of the
  // process. Left unset, the client counts and draws them. Set both to make the call from a helper
  // process on the rank's behalf.
  std::optional<uint64_t> call = {};
  std::optional<uint64_t> incarnation = {};
};

// How long a call waits, and how to watch or stop it.
struct CallOptions {
  // The longest time without progress.
  absl::Duration timeout = absl::Minutes(5);
  // Called on the calling thread about every 50 ms, with the tensor bytes that this call has dealt
  // with so far. Returning false ends the call with CANCELLED, and fails a save on every rank.
  std::function<bool(int64_t done_bytes)> keep_going = {};
};

struct CheckpointInfo {
  // RUN/NAME, never "latest".
  std::string name;
  // Grows with commit order. An overwrite makes a new version.
  uint64_t version = 0;
  std::optional<int64_t> step;
  std::map<std::string, std::string> labels;
  absl::Time commit_time;
  int world_size = 0;
  int64_t entries = 0;
  // The size of the state, with replicas and tied tensors counted once.
  int64_t logical_bytes = 0;
  // What this checkpoint added to the store: the pieces that it did not reuse, as stored.
  int64_t stored_bytes = 0;
  bool pinned = false;
  // Its other names, as the TAG of RUN/TAG, in ascending order.
  std::vector<std::string> tags = {};
  // RUN/NAME of the checkpoint that the saving job started from, or empty. It may be gone.
  std::string parent = {};
  // RUN/NAME of the run's latest until this commit, if that had a higher step. Retention deletes
  // nothing at such a commit, so tell the user now.
  std::string rewound_from = {};
  // The same in its copies, on any server.
  uint64_t content_id = 0;
};

struct RunInfo {
  std::string name;
  int64_t checkpoints = 0;
  CheckpointInfo latest;
};

struct SaveOptions {
  Member member = {};
  CallOptions call = {};
  // Ranks must agree on the next three.
  bool overwrite = false;
  // Unset means the name's trailing digits, if it has any.
  std::optional<int64_t> step = {};
  // A checkpoint of the same project to reuse unchanged pieces from. Empty means the run's latest.
  std::string base = {};
  // Merged over the ranks; the lowest rank wins a conflict.
  std::map<std::string, std::string> labels = {};
  // Lossless, and worth it on a slow link or a small disk. Loads need not be told.
  bool compress = false;
  // Send each changed piece as its difference from the base's. For that the client keeps a copy of
  // what this rank saved last in the run. What it has no copy of is sent and stored compressed.
  bool delta = false;
  // For CheckpointInfo. Only a copy gives a `content_id`. An old server records neither.
  std::string parent = {};
  uint64_t content_id = 0;
  // For a copy of an old checkpoint that the newer ones will be moved after: retention waits.
  bool fills_gap = false;
};

struct SaveResult {
  CheckpointInfo checkpoint;
  // What this rank sent of its pieces, after any compression, and what the server had already.
  int64_t sent_bytes = 0;
  int64_t reused_bytes = 0;
  // Whether the server knew this rank's plan by its fingerprint.
  bool plan_cached = false;
  // Small replicated entries on which ranks differed, so that each rank's copy was kept. At most
  // the first 100.
  std::vector<std::string> differing_keys;
};

struct OpenOptions {
  Member member = {};
  CallOptions call = {};
  // List every rank's copy of per-rank entries.
  bool all_ranks = false;
  // Fill in StoredEntry::shards.
  bool shards = false;
  // The checkpoint that the loads' targets hold already, so that only differences need to come.
  // Where they hold something else, or it is gone, the pieces come whole.
  std::string since = {};
};

struct StoredShard {
  Box box;
  // The rank that wrote it.
  int rank = 0;
};

// An entry as the opening rank sees it. The shape of a value or a file is {length of this rank's
// copy}. A tied entry loads like any other.
struct StoredEntry {
  Entry entry;
  // For a per-rank entry, whose copy this is: with the world size that saved, the opening rank's
  // (and the key is not listed if that rank had none); with another, the lowest rank's.
  std::optional<int> owner;
  // Replicas differed. The world size that saved gets each rank its own copy, and any other gets
  // the lowest rank's.
  bool replicas_differ = false;
  std::vector<StoredShard> shards;
  // Set if only some ranks held this key, and it is not per-rank: the opening rank, if it was one
  // of them and has the world size that saved; otherwise the lowest of them.
  std::optional<int> holder;
};

struct LoadResult {
  // The bytes of pieces that came, as they were sent.
  int64_t received_bytes = 0;
};

// One immutable version of a checkpoint. It stays loadable while this object lives, even if it is
// deleted or overwritten. Use it from one thread at a time. It may outlive its Client.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual const CheckpointInfo& info() const = 0;
  // In the order in which they were saved.
  virtual std::span<const StoredEntry> entries() const = 0;

  // Fills every target or fails. Missing keys and mismatched dtypes or shapes are reported together
  // (Reason::kStateMismatch) before any target is touched. After any other failure the targets'
  // contents are undefined. May be called many times.
  virtual absl::StatusOr<LoadResult> Load(std::span<const LoadTarget> targets,
                                          const CallOptions& call = {}) = 0;

  // Passes some of `entries()` to `take` in turn, whole and row-major, while the next ones load. It
  // holds two batches at a time, each of 64 MiB or of one entry. An error from `take` ends it.
  absl::Status ForEach(
      std::span<const StoredEntry* const> wanted,
      const std::function<absl::Status(const StoredEntry&, std::span<const std::byte>)>& take,
      const CallOptions& call = {});
};

struct FollowOptions {
  // Begin after this checkpoint of the run. If retention has taken it, its step says where it was.
  // With neither this nor `after_version`, begin at the run's latest.
  std::string after = {};
  std::optional<uint64_t> after_version = {};
  // Pass over every checkpoint that is no longer the latest when it is asked for.
  bool newest = false;
  CallOptions call = {};
};

// A place in a run's order of commits. Use it from one thread at a time. It may outlive its Client.
class Follower {
 public:
  virtual ~Follower() = default;

  // The next checkpoint that the run still has, or nothing if none is committed within `wait`. The
  // call's timeout counts only the time for which the server does not answer. Its `keep_going` is
  // asked four times a second.
  virtual absl::StatusOr<std::optional<CheckpointInfo>> Next(
      absl::Duration wait = absl::InfiniteDuration(), const CallOptions& call = {}) = 0;
};

struct ClientOptions {
  // HOST:PORT, or unix:PATH.
  std::string address;
  // The connections that one save or load moves bytes over.
  int streams = 4;
  // How long to try a server that this client has never reached. Once it has, a call's own timeout
  // applies, so that a trainer rides through a restart.
  absl::Duration connect_timeout = absl::Seconds(2);
  // A bearer token, for a server that asks for one.
  std::string token = {};
  // Use TLS, trusting the system's authorities. Any of the three PEM files below implies it.
  bool tls = false;
  // The authorities to trust in place of the system's.
  std::string tls_ca_file = {};
  // This client's certificate chain and key, for mutual TLS.
  std::string tls_cert_file = {};
  std::string tls_key_file = {};
};

namespace internal {
class Connection;
class PrivateServer;
}  // namespace internal

// Thread-safe and cheap to copy. Like any gRPC client, it does not survive fork().
class Client {
 public:
  // Checks the options. The first call connects.
  static absl::StatusOr<Client> Create(const ClientOptions& options);

  // Succeeds if a Shardkeep server answers.
  absl::Status Ping(const CallOptions& call = {}) const;

  // Whether the server has a feature that docs/protocol.md names. A yes is remembered.
  absl::StatusOr<bool> Supports(std::string_view feature, const CallOptions& call = {}) const;

  // Saves this rank's share of RUN/NAME and waits for the other ranks. OK means that the whole
  // checkpoint is visible and survives power loss. After an error nothing was published, except
  // that the outcome is unknown if the server became unreachable, or the call was cancelled, after
  // every rank had sent everything.
  absl::StatusOr<SaveResult> Save(std::string_view name, std::span<const SaveEntry> state,
                                  const SaveOptions& options = {}) const;

  // Takes the place of a Save that this rank cannot make, so that the other ranks fail at once with
  // `why` and do not wait for their timeout.
  absl::Status AbandonSave(std::string_view name, std::string_view why,
                           const SaveOptions& options) const;

  // Opens RUN/NAME, RUN/TAG or RUN/latest. Waits for no other rank, yet gives every rank of the
  // group the same version.
  absl::StatusOr<std::unique_ptr<Checkpoint>> Open(std::string_view name,
                                                   const OpenOptions& options = {}) const;

  // Describes RUN/NAME, RUN/TAG or RUN/latest, or is NOT_FOUND.
  absl::StatusOr<CheckpointInfo> Get(std::string_view name, const CallOptions& call = {}) const;

  // A run's checkpoints, oldest commit first. Empty for an unknown run.
  absl::StatusOr<std::vector<CheckpointInfo>> List(std::string_view run,
                                                   const CallOptions& call = {}) const;

  // Starts to follow a run, which need not have a checkpoint yet.
  absl::StatusOr<std::unique_ptr<Follower>> Follow(std::string_view run,
                                                   const FollowOptions& options = {}) const;

  // The runs that have a checkpoint, by name.
  absl::StatusOr<std::vector<RunInfo>> ListRuns(const CallOptions& call = {}) const;

  // OK survives power loss. Loads in progress finish.
  absl::Status Delete(std::string_view name, const CallOptions& call = {}) const;

 private:
  friend class Admin;
  friend class internal::PrivateServer;
  explicit Client(std::shared_ptr<internal::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace shardkeep
