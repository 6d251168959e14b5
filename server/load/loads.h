// Makes a name mean one version to all the ranks of a load, although none waits for another.
//
// The first rank to ask settles it. Attendance says who else is of that load.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/base/metrics.h"
#include "server/base/threads.h"
#include "server/catalog/content_index.h"
#include "server/load/attendance.h"

namespace shardkeep::v1 {
class OpenLoad;
class Operation;
}  // namespace shardkeep::v1

namespace shardkeep::server {

// Thread-safe.
class Loads {
 private:
  struct Answer;
  struct Group;

 public:
  // One rank's stream. If it is destroyed without Close, its lease lingers for a retry.
  class Reader {
   public:
    explicit Reader(Loads& loads) : loads_(loads) {}
    ~Reader();
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;

    // The checkpoint's description is not set for a resumed stream.
    const OpenedCheckpoint& opened() const { return opened_; }
    void Close() { closed_ = true; }
    bool aborted() const;
    void Want(int64_t bytes);
    void Progress(int64_t done_bytes);

   private:
    friend class Loads;
    Loads& loads_;
    OpenedCheckpoint opened_;
    Waker wake_;
    bool closed_ = false;
    std::shared_ptr<Group> group_;
    std::shared_ptr<Answer> answer_;
    // The rest is guarded by Loads::mu_.
    int rank_ = 0;
    int64_t wanted_bytes_ = 0;
    int64_t done_bytes_ = 0;
  };

  Loads(ContentIndex& contents, const Catalog& catalog, Attempts& attempts, Metrics& metrics,
        const Clock& clock)
      : contents_(contents),
        catalog_(catalog),
        attempts_(attempts),
        metrics_(metrics),
        clock_(clock) {}

  // Null means that the caller is to ask again when it is woken. That happens, for a few seconds,
  // to a latecomer whose fellows were given what the name no longer means: if it is really of a new
  // attempt, a rank that proves so is likely on its way.
  absl::StatusOr<std::unique_ptr<Reader>> Open(const CheckpointName& name, const v1::OpenLoad& open,
                                               const std::shared_ptr<const Process>& process,
                                               Waker wake);

  // Wakes those that are to ask again.
  void Tick();
  // Forgets the loads whose missing ranks have had their time.
  void Expire();
  std::vector<v1::Operation> Describe() const;
  // False if there is no such load.
  bool Abort(uint64_t id);

 private:
  // What the first rank to ask was told.
  struct Answer {
    Mutex mu;  // Held while the manifest is read, and wanted only by the ranks that need that.
    std::optional<absl::StatusOr<OpenedCheckpoint>> opened ABSL_GUARDED_BY(mu);
  };

  // The load that a group took the place of, until the group has its own answer.
  struct Predecessor {
    std::optional<uint64_t> version;
    std::vector<std::shared_ptr<const Process>> processes;
    // Whether some of them have turned out to be ranks of the new load.
    bool shares_ranks = false;
  };

  struct Group {
    uint64_t id = 0;
    std::string name;
    std::string job;
    int world_size = 0;
    // Whether other ranks may yet ask for it.
    bool is_shared = false;
    absl::Time opened_at;
    std::atomic<bool> aborted = false;

    // The rest is guarded by Loads::mu_.
    Attendance attendance;
    std::shared_ptr<Answer> answer = std::make_shared<Answer>();  // Until every rank has finished.
    // Of the answer. 0 is no checkpoint.
    std::optional<uint64_t> version = {};
    std::optional<Predecessor> predecessor = {};
    absl::Time hesitant_until = absl::InfinitePast();
    std::vector<Reader*> readers = {};
    absl::Time used_at = {};
  };

  std::shared_ptr<Group> NewGroup(uint64_t id, const CheckpointName& name, const v1::OpenLoad& open,
                                  Attendance attendance) const;
  // Null while a latecomer is to wait. `current_version` is what the name means now.
  std::shared_ptr<Group> GroupToOpen(const CheckpointName& name, const v1::OpenLoad& open,
                                     const Process& process, uint64_t current_version)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::shared_ptr<Group> GroupToResume(const CheckpointName& name, const v1::OpenLoad& open,
                                       const Process& process) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<OpenedCheckpoint> Resolve(Reader& reader, const CheckpointName& name);
  absl::StatusOr<OpenedCheckpoint> Resume(const CheckpointName& name, ManifestId id);
  void Leave(Reader& reader);

  ContentIndex& contents_;
  const Catalog& catalog_;
  Attempts& attempts_;
  Metrics& metrics_;
  const Clock& clock_;
  mutable Mutex mu_;
  std::map<uint64_t, std::shared_ptr<Group>> groups_ ABSL_GUARDED_BY(mu_);
  std::vector<Waker> hesitant_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
