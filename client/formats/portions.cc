#include "client/formats/portions.h"

#include <utility>

#include "client/formats/paths.h"
#include "common/cast.h"
#include "common/status.h"
#include "common/strided.h"

namespace shardkeep::internal {
namespace {

// Slices that follow each other in an attached file, but have tensors between them in the output.
// They are loaded as one, because the server checks a whole piece for each box that it is asked
// for.
struct Scraps {
  Slice whole;
  std::vector<MutableBytes> places = {};
  std::vector<std::byte> loaded = {};

  bool IsContinuedBy(const Slice& slice) const {
    return slice.stored == whole.stored && slice.box.offsets[0] == whole.box.end(0);
  }

  // Where to load `whole`.
  std::byte* Destination() {
    if (places.size() == 1) return places.front().data();
    loaded.resize(whole.bytes());
    return loaded.data();
  }

  void Distribute() const {
    if (loaded.empty()) return;
    Bytes left = loaded;
    for (const MutableBytes place : places) {
      CopyBytes(left.first(place.size()), place.data());
      left = left.subspan(place.size());
    }
  }
};

}  // namespace

int64_t BytesOf(std::span<const Slice> slices) {
  int64_t bytes = 0;
  for (const Slice& slice : slices) bytes += slice.bytes();
  return bytes;
}

PortionReader::PortionReader(Checkpoint& checkpoint, CallOptions call, Progress progress,
                             int64_t total_bytes)
    : checkpoint_(checkpoint),
      call_(std::move(call)),
      progress_(std::move(progress)),
      total_bytes_(total_bytes) {}

absl::StatusOr<Bytes> PortionReader::Load(std::span<const Slice> slices) {
  const int64_t bytes = BytesOf(slices);
  if (std::ssize(loaded_) < bytes) loaded_ = std::vector<std::byte>(bytes);
  const MutableBytes out = MutableBytes(loaded_).first(bytes);
  RETURN_IF_ERROR(LoadInto(slices, out));
  return Bytes(out);
}

absl::StatusOr<std::string> PortionReader::LoadText(const StoredEntry& stored) {
  const Slice whole = Slice::Whole(stored);
  std::string text(whole.bytes(), '\0');
  RETURN_IF_ERROR(LoadInto({&whole, 1}, AsMutableBytes(text)));
  return text;
}

absl::Status PortionReader::LoadInto(std::span<const Slice> slices, MutableBytes out) {
  std::vector<LoadTarget> targets;
  std::vector<Scraps> scraps;
  std::byte* next = out.data();
  for (const Slice& slice : slices) {
    if (slice.box.empty()) continue;
    std::byte* const place = std::exchange(next, next + slice.bytes());
    if (slice.stored->entry.kind != EntryKind::kFile) {
      targets.push_back(TargetFor(slice, place));
      continue;
    }
    if (scraps.empty() || !scraps.back().IsContinuedBy(slice)) {
      scraps.push_back({slice});
    } else {
      scraps.back().whole.box.sizes[0] += slice.bytes();
    }
    scraps.back().places.emplace_back(place, slice.bytes());
  }
  for (Scraps& run : scraps) targets.push_back(TargetFor(run.whole, run.Destination()));
  if (!targets.empty()) RETURN_IF_ERROR(checkpoint_.Load(targets, call_).status());
  for (const Scraps& run : scraps) run.Distribute();

  done_bytes_ += std::ssize(out);
  if (progress_) progress_(done_bytes_, total_bytes_);
  // A portion can load too quickly for the client to ask.
  if (call_.keep_going && !call_.keep_going(done_bytes_)) return absl::CancelledError("cancelled");
  return absl::OkStatus();
}

LoadTarget PortionReader::TargetFor(const Slice& slice, std::byte* place) {
  const Entry& entry = slice.stored->entry;
  LoadTarget target{.key = entry.key,
                    .dtype = entry.dtype,
                    .shape = entry.shape,
                    .box = slice.box,
                    .owner = slice.stored->owner};
  if (slice.dtype == entry.dtype) {
    target.data = place;
    return target;
  }
  target.deliver = [this, &slice, &entry, place](const Box& region, Bytes bytes) {
    thread_local std::vector<std::byte> converted;
    converted.resize(region.elements() * ElementBytes(slice.dtype));
    if (Cast(entry.dtype, bytes, slice.dtype, converted)) {
      const MutexLock lock(mu_);
      overflowed_.insert(entry.key);
    }
    Strides(slice.box.sizes, ElementBytes(slice.dtype)).Scatter(converted.data(), region, place);
    return absl::OkStatus();
  };
  return target;
}

std::optional<std::string> PortionReader::OverflowNote() {
  const MutexLock lock(mu_);
  if (overflowed_.empty()) return std::nullopt;
  return "numbers too large for the new dtype became infinite in " +
         QuoteSome(std::vector(overflowed_.begin(), overflowed_.end()));
}

}  // namespace shardkeep::internal
