#include "client/save/held_state.h"

#include "common/limits.h"
#include "common/status.h"
#include "common/strided.h"
#include "common/text.h"
#include "common/validate.h"

namespace shardkeep::internal {
namespace {

constexpr int64_t kSamples = 8;
constexpr int64_t kSampleBytes = 4 * kKiB;

absl::Status ValidateSource(const Entry& entry, const SaveShard& shard) {
  RETURN_IF_ERROR(ValidateBox(shard.box, entry.shape));
  if (entry.kind != EntryKind::kTensor &&
      (entry.dtype != DType::kUint8 || entry.shape.size() != 1 ||
       shard.box != Box::Whole(entry.shape))) {
    return InvalidArgument("a value or a file is one whole uint8 shard of shape [length]");
  }
  if (!shard.strides_bytes.empty() && shard.strides_bytes.size() != shard.box.ndim()) {
    return InvalidArgument("a shard has {} strides for {} dimensions", shard.strides_bytes.size(),
                           shard.box.ndim());
  }
  if (shard.data == nullptr && !shard.fetch && !shard.box.empty()) {
    return InvalidArgument("shard {} has no data", shard.box.ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HeldState> HeldState::Describe(std::span<const SaveEntry> state) {
  RETURN_IF_ERROR(CheckLimit("entries", state.size(), kMaxEntries));
  HeldState held;
  auto entries = std::make_shared<std::vector<Entry>>();
  entries->reserve(state.size());
  for (const auto& [entry, shards] : state) {
    RETURN_IF_ERROR(ValidateEntry(entry));
    const bool is_tensor = entry.kind == EntryKind::kTensor;
    for (const SaveShard& shard : shards) {
      if (const absl::Status valid = ValidateSource(entry, shard); !valid.ok()) {
        return Annotate(valid, Quote(entry.key));
      }
      held.plan_.shards.Add(entries->size(), is_tensor ? shard.box : Box());
      held.sources_.push_back(&shard);
    }
    entries->push_back(entry);
    if (!is_tensor) entries->back().shape.clear();
  }
  held.plan_.entries = std::move(entries);
  RETURN_IF_ERROR(ValidatePlan(held.plan_));
  return held;
}

int64_t HeldState::LengthBytes(uint32_t shard) const {
  return sources_[shard]->box.elements() * ElementBytes(EntryOf(shard).dtype);
}

PieceCut HeldState::Cut(uint32_t shard, int64_t piece_bytes) const {
  return {Box::Whole(sources_[shard]->box.sizes), ElementBytes(EntryOf(shard).dtype), piece_bytes};
}

Bytes HeldState::Borrow(uint32_t shard, const Box& region) const {
  const SaveShard& source = *sources_[shard];
  if (source.fetch) return {};
  const int64_t element_bytes = ElementBytes(EntryOf(shard).dtype);
  const std::optional<int64_t> offset_bytes =
      Strides(source.box.sizes, element_bytes, source.strides_bytes).DenseOffset(region);
  if (!offset_bytes) return {};
  return {static_cast<const std::byte*>(source.data) + *offset_bytes,
          static_cast<size_t>(region.elements() * element_bytes)};
}

absl::Status HeldState::Read(uint32_t shard, const Box& region, MutableBytes out) const {
  return ReadShard(*sources_[shard], EntryOf(shard).dtype, region, out);
}

absl::StatusOr<Digest> HeldState::ReplicaDigest(uint32_t shard, MutableBytes scratch) const {
  const bool whole = KeepsDifferingReplicas(EntryOf(shard));
  const PieceCut cut = Cut(shard, whole ? kPieceBytes : kSampleBytes);
  const int64_t count = whole ? cut.count() : std::min(kSamples, cut.count());
  Hasher hasher;
  for (int64_t i = 0; i < count; ++i) {
    // Evenly spaced, with both ends.
    const int64_t index = count == cut.count() ? i : i * (cut.count() - 1) / (count - 1);
    const MutableBytes bytes = scratch.first(cut.PieceBytes(index));
    RETURN_IF_ERROR(Read(shard, cut.Piece(index), bytes));
    hasher.Add(bytes);
  }
  return hasher.Finish();
}

}  // namespace shardkeep::internal
