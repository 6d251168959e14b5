#include "client/load/batch_queue.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "transport/routing.h"

namespace shardkeep::internal {
namespace {

// The server checks whole pieces to send parts of them. This bounds that work for one reply.
constexpr int64_t kBatchStoredBytes = 16 * kMiB;
// Each may cost a request to a bucket, so even tiny packs are work for several threads.
constexpr int kBatchPacks = 16;
constexpr size_t kLongestRun = 16;

}  // namespace

void BatchQueue::Add(std::vector<PendingRead> reads) {
  std::ranges::stable_sort(reads, {}, [](const PendingRead& it) {
    return std::pair<std::string_view, uint64_t>(it.planned->read->pack_id(),
                                                 it.planned->read->offset_bytes());
  });
  const MutexLock lock(mu_);
  std::string_view pack_id;
  Queue* queue = nullptr;
  int64_t wanted_bytes = 0;
  int listed = 0;  // The reads of the last batch, with those that describe what it holds.
  for (const PendingRead& pending : reads) {
    const v1::PieceRead& read = *pending.planned->read;
    const Queue* last = queue;
    const bool is_new_pack = queue == nullptr || read.pack_id() != pack_id;
    pack_id = read.pack_id();
    if (is_new_pack) queue = &queues_[ServerFor(pack_id, servers_)];
    const auto is_full = [&](const Batch& batch) {
      return wanted_bytes + pending.planned->LengthBytes() > kPieceBytes ||
             batch.stored_bytes >= kBatchStoredBytes ||
             listed + 1 + read.held().parts_size() > kMaxFramePieces ||
             (is_new_pack && batch.packs == kBatchPacks);
    };
    if (queue != last || is_full(queue->batches.back())) {
      queue->batches.emplace_back();
      ++size_;
      wanted_bytes = listed = 0;
    }
    Batch& batch = queue->batches.back();
    batch.packs += is_new_pack ? 1 : 0;
    batch.reads.push_back(pending);
    listed += 1 + read.held().parts_size();
    batch.stored_bytes += read.piece().length_bytes();
    for (const auto& part : read.held().parts())
      batch.stored_bytes += part.read().piece().length_bytes();
    batch.has_parts |= read.has_region();
    wanted_bytes += pending.planned->LengthBytes();
  }
  changed_.NotifyAll();
}

void BatchQueue::Close() {
  const MutexLock lock(mu_);
  closed_ = true;
  changed_.NotifyAll();
}

size_t BatchQueue::size() {
  const MutexLock lock(mu_);
  return size_;
}

absl::StatusOr<std::optional<size_t>> BatchQueue::AwaitWork(size_t start, const Tick& tick) {
  for (;;) {
    RETURN_IF_ERROR(tick());
    const MutexLock lock(mu_);
    for (size_t i = 0; i < queues_.size(); ++i) {
      const size_t server = (start + i) % queues_.size();
      if (queues_[server].claimed < queues_[server].batches.size()) return server;
    }
    if (closed_) return std::nullopt;
    changed_.WaitFor(mu_, kTick);
  }
}

std::vector<const Batch*> BatchQueue::ClaimRun(size_t server, int threads) {
  const MutexLock lock(mu_);
  Queue& queue = queues_[server];
  const size_t left = queue.batches.size() - queue.claimed;
  const size_t length = std::min(left, std::clamp<size_t>(left / threads / 4, 1, kLongestRun));
  std::vector<const Batch*> run;
  // Other ranks want the other parts of a piece. They find it in the server's caches only if all of
  // them go through the pieces in nearly the same order.
  while (run.size() < length && (run.empty() || !run.back()->has_parts)) {
    run.push_back(&queue.batches[queue.claimed++]);
  }
  return run;
}

}  // namespace shardkeep::internal
