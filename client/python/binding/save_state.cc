#include "save_state.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/parallel.h"

namespace shardkeep::internal::python {
namespace {

constexpr int64_t kCacheLineBytes = 64;
// Copying less than this does not pay for starting a thread.
constexpr int64_t kBytesPerCopyThread = int64_t{16} << 20;
constexpr int64_t kBytesPerCopy = int64_t{64} << 20;

std::string_view View(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

int64_t ShardBytes(const SaveShard& shard, DType dtype) {
  return shard.box.elements() * ElementBytes(dtype);
}

int64_t SlotBytes(const SaveShard& shard, DType dtype) {
  return (ShardBytes(shard, dtype) + kCacheLineBytes - 1) / kCacheLineBytes * kCacheLineBytes;
}

// A shard, or a part of a dense one, on its way to the staging buffer.
struct Copy {
  const SaveShard* from;
  DType dtype;
  int64_t offset_bytes;
  std::span<std::byte> to;

  absl::Status Run() const {
    if (!from->strides_bytes.empty()) {
      return ReadShard(*from, dtype, Box::Whole(from->box.sizes), to);
    }
    std::memcpy(to.data(), static_cast<const std::byte*>(from->data) + offset_bytes, to.size());
    return absl::OkStatus();
  }
};

// Cuts a large dense shard into parts, so that the threads can share it.
void PlanCopies(const SaveShard& shard, DType dtype, std::byte* slot, std::vector<Copy>& copies) {
  const int64_t size_bytes = ShardBytes(shard, dtype);
  const int64_t step = shard.strides_bytes.empty() ? kBytesPerCopy : size_bytes;
  for (int64_t at = 0; at < size_bytes; at += step) {
    const auto length = static_cast<size_t>(std::min(step, size_bytes - at));
    copies.push_back({&shard, dtype, at, {slot + at, length}});
  }
}

}  // namespace

void SaveState::Reserve(size_t more_entries) { entries_.reserve(entries_.size() + more_entries); }

void SaveState::AddValue(std::string key, const nb::bytes& nesting, const nb::bytes& data,
                         bool per_rank) {
  values_.push_back(data);
  Entry& entry = entries_.emplace_back(SaveEntry::Value(std::move(key), View(data))).entry;
  entry.nesting = View(nesting);
  entry.per_rank = per_rank;
}

void SaveState::AddFile(std::string name, const nb::bytes& data) {
  values_.push_back(data);
  entries_.push_back(SaveEntry::File(std::move(name), View(data)));
}

void SaveState::AddTensor(std::string key, const nb::bytes& nesting, int dtype, Dims shape,
                          bool per_rank) {
  const DType checked = Unwrap(DTypeFromNumber(dtype));
  Entry& entry = entries_.emplace_back().entry;
  entry.key = std::move(key);
  entry.dtype = checked;
  entry.shape = std::move(shape);
  entry.nesting = View(nesting);
  entry.per_rank = per_rank;
}

void SaveState::AddWhole(std::string key, const nb::bytes& nesting, int dtype, const Dims& shape,
                         uintptr_t address) {
  const DType checked = Unwrap(DTypeFromNumber(dtype));
  entries_.push_back(SaveEntry::Tensor(std::move(key), checked, shape, ToPointer(address)));
  entries_.back().entry.nesting = View(nesting);
}

void SaveState::AddTied(std::string key, const nb::bytes& nesting, size_t origin) {
  Entry entry = entries_.at(origin).entry;
  entry.tied_to = std::exchange(entry.key, std::move(key));
  entry.nesting = View(nesting);
  ties_.push_back({entries_.size(), origin});
  entries_.push_back({std::move(entry), {}});
}

SaveEntry& SaveState::LastTensor() {
  if (entries_.empty() || entries_.back().entry.kind != EntryKind::kTensor) {
    throw nb::value_error("a shard must follow its tensor");
  }
  return entries_.back();
}

void SaveState::MarkNumpy(bool may_differ) {
  Entry& entry = LastTensor().entry;
  entry.from_numpy = true;
  entry.may_differ = may_differ;
}

void SaveState::AddShard(Dims offsets, Dims sizes, uintptr_t address, Dims strides) {
  SaveEntry& tensor = LastTensor();
  tensor.shards.push_back({.box = {std::move(offsets), std::move(sizes)},
                           .data = ToPointer(address),
                           .strides_bytes = ToByteStrides(std::move(strides), tensor.entry.dtype)});
}

size_t SaveState::AddFetchedShard(Dims offsets, Dims sizes, nb::object fetch) {
  SaveEntry& tensor = LastTensor();
  fetched_.push_back({entries_.size() - 1, tensor.shards.size(), std::move(fetch)});
  tensor.shards.push_back({.box = {std::move(offsets), std::move(sizes)}});
  return fetched_.size() - 1;
}

int64_t SaveState::StagingBytes() const {
  int64_t bytes = 0;
  for (const auto& [entry, shards] : entries_) {
    if (entry.kind != EntryKind::kTensor) continue;
    for (const SaveShard& shard : shards) bytes += SlotBytes(shard, entry.dtype);
  }
  return bytes;
}

std::vector<int64_t> SaveState::Stage(uintptr_t address, int threads) {
  std::byte* const buffer = ToPointer(address);
  int64_t used_bytes = 0;
  std::vector<Copy> copies;
  copies.reserve(entries_.size());
  std::vector<std::pair<SaveShard*, std::byte*>> slots;
  slots.reserve(entries_.size());
  for (auto& [entry, shards] : entries_) {
    if (entry.kind != EntryKind::kTensor) continue;  // Values are immutable already.
    for (SaveShard& shard : shards) {
      if (shard.data != nullptr) PlanCopies(shard, entry.dtype, buffer + used_bytes, copies);
      slots.emplace_back(&shard, buffer + used_bytes);
      used_bytes += SlotBytes(shard, entry.dtype);
    }
  }
  Unwrap([&] {
    const WithoutGil released;
    return ParallelFor(copies.size(), std::min<int64_t>(threads, used_bytes / kBytesPerCopyThread),
                       [&](size_t i) { return copies[i].Run(); });
  }());
  for (const auto& [shard, slot] : slots) {
    shard->data = slot;
    shard->strides_bytes.clear();
  }

  std::vector<int64_t> left;
  for (const auto& [entry, shard, fetch] : std::exchange(fetched_, {})) {
    const auto* slot = static_cast<const std::byte*>(entries_[entry].shards[shard].data);
    left.push_back(slot - buffer);
  }
  return left;
}

std::span<const SaveEntry> SaveState::Prepare(Call& call) {
  for (const Fetched& fetched : fetched_) {
    entries_[fetched.entry].shards[fetched.shard].fetch =
        [&call, fetch = nb::handle(fetched.fetch)](const Box& region, std::span<std::byte> bytes) {
          return call.CopyRegion(fetch, region, bytes.data());
        };
  }
  for (const auto& [entry, origin] : ties_) entries_[entry].shards = entries_[origin].shards;
  return entries_;
}

void BindSaveState(nb::module_& module) {
  nb::class_<SaveState>(module, "SaveState")
      .def(nb::init<>())
      .def("__len__", &SaveState::size)
      .def("reserve", &SaveState::Reserve)
      .def("add_value", &SaveState::AddValue)
      .def("add_file", &SaveState::AddFile)
      .def("add_tensor", &SaveState::AddTensor)
      .def("add_whole", &SaveState::AddWhole)
      .def("add_tied", &SaveState::AddTied)
      .def("mark_numpy", &SaveState::MarkNumpy)
      .def("add_shard", &SaveState::AddShard)
      .def("add_fetched_shard", &SaveState::AddFetchedShard)
      .def("staging_bytes", &SaveState::StagingBytes)
      .def("stage", &SaveState::Stage);
}

}  // namespace shardkeep::internal::python
