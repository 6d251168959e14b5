#include "server/upkeep/tensor_stats.h"

#include "common/limits.h"
#include "common/numbers.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::server {

absl::StatusOr<v1::TensorStats> Summarise(const Manifest& manifest, uint32_t entry,
                                          PieceFinder& finder, const Pace& pace) {
  const LayoutEntry& tensor = manifest.layout().entries()[entry];
  const LayoutEntry& stored = manifest.layout().Stored(entry);
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  Tally tally;
  for (uint32_t i = 0; i < stored.shard_count; ++i) {
    for (const Piece& piece : manifest.PiecesOf(stored.first_shard + i)) {
      const absl::StatusOr<Bytes> bytes = finder.Read(piece, {scratch.get(), kPieceBytes});
      if (absl::IsDataLoss(bytes.status())) {
        return Error({Reason::kDamaged, {tensor.entry.key}}, "{}: {}", Quote(tensor.entry.key),
                     Message(bytes.status()));
      }
      RETURN_IF_ERROR(bytes.status());
      tally.Add(tensor.entry.dtype, *bytes);
      RETURN_IF_ERROR(pace(std::ssize(*bytes)));
    }
  }
  v1::TensorStats stats;
  stats.set_key(tensor.entry.key);
  if (tensor.owner && !tensor.is_uneven()) stats.set_owner(*tensor.owner);
  stats.set_nans(tally.nans());
  stats.set_infinities(tally.infinities());
  if (tally.finite() == 0) return stats;
  stats.set_min(tally.min());
  stats.set_max(tally.max());
  stats.set_mean(tally.mean());
  return stats;
}

}  // namespace shardkeep::server
