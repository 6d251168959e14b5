// One rank's share of a checkpoint, which Python builds entry by entry.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "call.h"
#include "module.h"

namespace shardkeep::internal::python {

// Borrows tensor memory, which Python keeps alive. Owns the bytes of values and the callbacks.
class SaveState {
 public:
  void Reserve(size_t more_entries);
  void AddValue(std::string key, const nb::bytes& nesting, const nb::bytes& data, bool per_rank);
  void AddFile(std::string name, const nb::bytes& data);
  void AddTensor(std::string key, const nb::bytes& nesting, int dtype, Dims shape, bool per_rank);
  // A dense tensor with its one shard.
  void AddWhole(std::string key, const nb::bytes& nesting, int dtype, const Dims& shape,
                uintptr_t address);
  // A second name for the tensor at index `origin`, which has all its shards.
  void AddTied(std::string key, const nb::bytes& nesting, size_t origin);

  // These add to the last tensor.
  void MarkNumpy(bool may_differ);
  void AddShard(Dims offsets, Dims sizes, uintptr_t address, Dims strides);
  // Returns how many fetched shards there were before.
  size_t AddFetchedShard(Dims offsets, Dims sizes, nb::object fetch);

  size_t size() const { return entries_.size(); }
  std::span<SaveEntry> entries() { return entries_; }
  // Raises unless the last entry is a tensor.
  SaveEntry& LastTensor();

  // The size of the buffer that Stage needs.
  int64_t StagingBytes() const;

  // Copies the shards into the buffer at `address`, and saves from there from now on. The fetched
  // ones are left to Python: returns their offsets in the buffer, in order.
  std::vector<int64_t> Stage(uintptr_t address, int threads);

  // The entries, with their callbacks reporting to `call`.
  std::span<const SaveEntry> Prepare(Call& call);

 private:
  struct Fetched {
    size_t entry;
    size_t shard;
    nb::object fetch;
  };
  struct Tie {
    size_t entry;
    size_t origin;
  };

  std::vector<SaveEntry> entries_;  // A tied entry has no shards until Prepare.
  std::vector<Fetched> fetched_;
  std::vector<Tie> ties_;
  std::vector<nb::bytes> values_;
};

}  // namespace shardkeep::internal::python
