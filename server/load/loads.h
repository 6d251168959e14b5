// Makes a name mean one version to all the ranks of a load, although none waits for another.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/base/metrics.h"
#include "server/base/threads.h"
#include "server/catalog/contents.h"
#include "server/jobs/attempts.h"

namespace shardkeep {

namespace v1 {
class OpenLoad;
class Operation;
}  // namespace v1

// Thread-safe.
class Loads {
 private:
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
    // The rest is guarded by Loads::mu_.
    int rank_ = 0;
    int64_t wanted_bytes_ = 0;
    int64_t done_bytes_ = 0;
  };

  Loads(Contents& contents, Metrics& metrics, const Clock& clock)
      : contents_(contents), metrics_(metrics), clock_(clock) {}

  absl::StatusOr<std::unique_ptr<Reader>> Open(const CheckpointName& name, const v1::OpenLoad& open,
                                               const std::shared_ptr<const Process>& process,
                                               Waker wake);

  // Forgets the loads whose missing ranks have had their time.
  void Tick();
  std::vector<v1::Operation> Describe() const;
  // False if there is no such load.
  bool Abort(uint64_t id);

 private:
  struct Group {
    uint64_t id = 0;
    std::string name;
    std::string job;
    int world_size = 0;
    int awaited = 0;  // How many ranks will use it.
    absl::Time opened_at;
    std::atomic<bool> aborted = false;

    Mutex resolving;
    // What the first rank to ask was told, kept until every rank has finished.
    std::optional<absl::StatusOr<OpenedCheckpoint>> resolved ABSL_GUARDED_BY(resolving);

    // The rest is guarded by Loads::mu_.
    std::map<int, std::shared_ptr<const Process>> askers;
    std::set<int> finished;
    std::vector<Reader*> readers;
    absl::Time used_at;
  };

  std::shared_ptr<Group> GroupFor(const CheckpointName& name, const v1::OpenLoad& open,
                                  const std::shared_ptr<const Process>& process);
  absl::StatusOr<OpenedCheckpoint> Resolve(Group& group, const CheckpointName& name,
                                           const v1::OpenLoad& open);
  void Leave(Reader& reader);

  Contents& contents_;
  Metrics& metrics_;
  const Clock& clock_;
  mutable Mutex mu_;
  std::map<uint64_t, std::shared_ptr<Group>> groups_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep
