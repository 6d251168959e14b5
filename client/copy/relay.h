// Feeds the shards of a save from an open checkpoint.
#pragma once

#include <deque>
#include <future>
#include <vector>

#include "common/bytes.h"
#include "common/mutex.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

// A save goes through its pieces in order, on several threads. So they are loaded in batches, each
// while the one before it is being sent.
class Relay {
 public:
  // It holds a few batches at a time.
  Relay(Checkpoint& source, int64_t batch_bytes, absl::Duration timeout)
      : source_(source), batch_bytes_(batch_bytes), call_{.timeout = timeout} {}

  // Describe every shard, in the order of the save, before that begins. `stored` is borrowed.
  SaveShard Describe(const StoredEntry& stored, const Box& shard);

 private:
  struct Part {
    const StoredEntry* stored;
    Box box;
    size_t batch;
    int64_t offset_bytes;
  };
  struct Batch {
    size_t first_part = 0;
    int64_t size_bytes = 0;
  };
  using Loading = std::shared_future<absl::StatusOr<std::unique_ptr<std::byte[]>>>;

  absl::Status CopyFromBatch(const Part& part, const Box& box, MutableBytes out);
  Loading Start(size_t batch);
  absl::StatusOr<std::unique_ptr<std::byte[]>> LoadBatch(size_t batch);
  absl::Status Load(std::span<const LoadTarget> targets);

  Mutex source_mu_;
  Checkpoint& source_;
  const int64_t batch_bytes_;
  const CallOptions call_;
  std::vector<Part> parts_;
  std::vector<Batch> batches_;
  Mutex mu_;
  // Last, because destroying it waits for the threads that use the rest.
  std::deque<std::pair<size_t, Loading>> held_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::internal
