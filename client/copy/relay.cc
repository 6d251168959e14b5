#include "client/copy/relay.h"

#include <algorithm>

#include "common/limits.h"
#include "common/piece_cut.h"
#include "common/status.h"
#include "common/strided.h"

namespace shardkeep::internal {
namespace {

// More than a save's threads can be in the middle of, with the batch that is loading.
constexpr int64_t kLeastRelayedBytes = 24 * kMiB;
constexpr size_t kLeastRelayedBatches = 3;

LoadTarget RelayTarget(const StoredEntry& stored, const Box& box, std::byte* place) {
  return {stored.entry.key, stored.entry.dtype, stored.entry.shape, box, place};
}

}  // namespace

SaveShard Relay::Describe(const StoredEntry& stored, const Box& shard) {
  const PieceCut cut(shard, ElementBytes(stored.entry.dtype), kPieceBytes);
  const size_t first_part = parts_.size();
  // A tied tensor is not sent, unless its tie is dropped.
  const bool is_batched = stored.entry.tied_to.empty();
  for (int64_t i = 0; is_batched && i < cut.count(); ++i) {
    if (batches_.empty() || batches_.back().size_bytes + cut.PieceBytes(i) > batch_bytes_) {
      batches_.push_back({parts_.size()});
    }
    parts_.push_back({&stored, cut.Piece(i), batches_.size() - 1, batches_.back().size_bytes});
    batches_.back().size_bytes += cut.PieceBytes(i);
  }
  const auto fetch = [=, this, &stored](Box box, MutableBytes out) {
    if (box.empty()) return absl::OkStatus();
    for (size_t d = 0; d < box.ndim(); ++d) box.offsets[d] += shard.offsets[d];
    const auto [first, end] = cut.Spanning(box);
    if (is_batched && end == first + 1) return CopyFromBatch(parts_[first_part + first], box, out);
    const LoadTarget target = RelayTarget(stored, box, out.data());
    return Load({&target, 1});
  };
  return {.box = shard, .fetch = fetch};
}

absl::Status Relay::CopyFromBatch(const Part& part, const Box& box, MutableBytes out) {
  const Loading loading = Start(part.batch);
  RETURN_IF_ERROR(loading.get().status());
  if (part.batch + 1 < batches_.size()) Start(part.batch + 1);
  Strides(part.box.sizes, ElementBytes(part.stored->entry.dtype))
      .Gather(loading.get()->get() + part.offset_bytes, box.RelativeTo(part.box), out.data());
  return absl::OkStatus();
}

Relay::Loading Relay::Start(size_t batch) {
  const MutexLock lock(mu_);
  const auto found = std::ranges::find(held_, batch, &std::pair<size_t, Loading>::first);
  if (found != held_.end()) return found->second;
  if (held_.size() >= std::max<size_t>(kLeastRelayedBatches, kLeastRelayedBytes / batch_bytes_)) {
    held_.pop_front();
  }
  return held_.emplace_back(batch, std::async(std::launch::async, &Relay::LoadBatch, this, batch))
      .second;
}

absl::StatusOr<std::unique_ptr<std::byte[]>> Relay::LoadBatch(size_t batch) {
  auto bytes = std::make_unique_for_overwrite<std::byte[]>(batches_[batch].size_bytes);
  std::vector<LoadTarget> targets;
  for (size_t i = batches_[batch].first_part; i < parts_.size() && parts_[i].batch == batch; ++i) {
    const Part& part = parts_[i];
    targets.push_back(RelayTarget(*part.stored, part.box, bytes.get() + part.offset_bytes));
  }
  RETURN_IF_ERROR(Load(targets));
  return bytes;
}

absl::Status Relay::Load(std::span<const LoadTarget> targets) {
  const MutexLock lock(source_mu_);
  return source_.Load(targets, call_).status();
}

}  // namespace shardkeep::internal
