// Checkpoint::ForEach: whole entries in turn, a batch ahead of their taker.
#include <atomic>
#include <future>
#include <vector>

#include "client/rpc/call_monitor.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "common/status.h"
#include "shardkeep/client.h"

namespace shardkeep {
namespace {

constexpr int64_t kStreamedBatchBytes = 64 * kMiB;

using WantedEntries = std::span<const StoredEntry* const>;

int64_t WholeBytes(const StoredEntry& stored) {
  return Box::Whole(stored.entry.shape).elements() * ElementBytes(stored.entry.dtype);
}

struct LoadedBatch {
  WantedEntries entries;
  std::unique_ptr<std::byte[]> bytes;
};

// Loads the first of `wanted`, and as many more as fit.
absl::StatusOr<LoadedBatch> LoadBatch(Checkpoint& checkpoint, WantedEntries wanted,
                                      const CallOptions& call) {
  size_t count = 1;
  int64_t bytes = WholeBytes(*wanted[0]);
  while (count < wanted.size() && bytes + WholeBytes(*wanted[count]) <= kStreamedBatchBytes) {
    bytes += WholeBytes(*wanted[count++]);
  }
  LoadedBatch batch{wanted.first(count), std::make_unique_for_overwrite<std::byte[]>(bytes)};
  std::vector<LoadTarget> targets;
  std::byte* place = batch.bytes.get();
  for (const StoredEntry* stored : batch.entries) {
    const Entry& entry = stored->entry;
    targets.push_back({.key = entry.key,
                       .dtype = entry.dtype,
                       .shape = entry.shape,
                       .box = Box::Whole(entry.shape),
                       .data = std::exchange(place, place + WholeBytes(*stored)),
                       .owner = stored->owner,
                       .is_blank = true});
  }
  RETURN_IF_ERROR(checkpoint.Load(targets, call).status());
  return batch;
}

}  // namespace

absl::Status Checkpoint::ForEach(WantedEntries wanted,
                                 const std::function<absl::Status(const StoredEntry&, Bytes)>& take,
                                 const CallOptions& call) {
  std::atomic<bool> is_over = false;
  const CallOptions ahead{call.timeout, [&](int64_t /*done_bytes*/) { return !is_over; }};
  std::future<absl::StatusOr<LoadedBatch>> next;
  const auto load_next = [&] {
    if (!wanted.empty())
      next = std::async(std::launch::async, LoadBatch, std::ref(*this), wanted, ahead);
  };
  const auto take_all = [&] {
    int64_t done_bytes = 0;
    for (load_next(); next.valid();) {
      do {
        if (call.keep_going && !call.keep_going(done_bytes))
          return absl::CancelledError("the call was cancelled");
      } while (next.wait_for(absl::ToChronoMilliseconds(internal::kTick)) !=
               std::future_status::ready);
      ASSIGN_OR_RETURN(const LoadedBatch batch, next.get());
      wanted = wanted.subspan(batch.entries.size());
      load_next();
      const std::byte* place = batch.bytes.get();
      for (const StoredEntry* stored : batch.entries) {
        const Bytes bytes(place, WholeBytes(*stored));
        RETURN_IF_ERROR(take(*stored, bytes));
        place += bytes.size();
        done_bytes += std::ssize(bytes);
      }
    }
    return absl::OkStatus();
  };
  absl::Status status = take_all();
  is_over = true;
  return status;
}

}  // namespace shardkeep
