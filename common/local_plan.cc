#include "common/local_plan.h"

#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"

namespace shardkeep {
namespace {

// Digests fields so that no two sequences of them give the same bytes.
class FieldHasher {
 public:
  void Add(int64_t number) { Append(std::as_bytes(std::span(&number, 1))); }
  void Add(std::string_view text) { AddSized(AsBytes(text)); }
  void Add(const Dims& dims) { AddSized(std::as_bytes(std::span(dims))); }

  Digest Finish() {
    Flush();
    return hasher_.Finish();
  }

 private:
  void AddSized(Bytes bytes) {
    Add(std::ssize(bytes));
    Append(bytes);
  }
  void Append(Bytes bytes) {
    pending_ += AsText(bytes);
    if (std::ssize(pending_) > 16 * kKiB) Flush();
  }
  void Flush() {
    hasher_.Add(AsBytes(pending_));
    pending_.clear();
  }

  Hasher hasher_;
  std::string pending_;
};

absl::Status ValidateEntries(const std::vector<Entry>& entries) {
  RETURN_IF_ERROR(CheckLimit("entries", entries.size(), kMaxEntries));
  absl::flat_hash_map<std::string_view, const Entry*> by_key(entries.size());
  for (const Entry& entry : entries) {
    RETURN_IF_ERROR(ValidateEntry(entry));
    if (entry.kind != EntryKind::kTensor && !entry.shape.empty()) {
      return InvalidArgument("{}: a plan gives a value or a file no shape", Quote(entry.key));
    }
    if (entry.may_differ && entry.per_rank) {
      return InvalidArgument("{}: per-rank state has no replicas that may differ",
                             Quote(entry.key));
    }
    if (!by_key.emplace(entry.key, &entry).second) {
      return InvalidArgument("key {} appears twice", Quote(entry.key));
    }
  }
  for (const Entry& entry : entries) {
    if (entry.tied_to.empty()) continue;
    const auto found = by_key.find(entry.tied_to);
    const Entry* target = found == by_key.end() ? nullptr : found->second;
    if (target == nullptr || target->kind != EntryKind::kTensor || target->per_rank ||
        !target->tied_to.empty() || target->dtype != entry.dtype || target->shape != entry.shape) {
      return InvalidArgument(
          "{} is tied to {}, which is not an untied tensor of the same dtype and shape",
          Quote(entry.key), Quote(entry.tied_to));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidatePlan(const LocalPlan& plan) {
  const std::vector<Entry>& entries = *plan.entries;
  RETURN_IF_ERROR(ValidateEntries(entries));
  RETURN_IF_ERROR(CheckLimit("shards", plan.shards.size(), kMaxShards));
  std::vector<uint32_t> shard_counts(entries.size());
  for (const EntryBox shard : plan.shards.All()) {
    if (shard.entry >= entries.size()) {
      return InvalidArgument("a shard names entry {} of {}", shard.entry, entries.size());
    }
    const Entry& entry = entries[shard.entry];
    if (const absl::Status fits = ValidateBox(shard.box, entry.shape); !fits.ok()) {
      return Annotate(fits, Quote(entry.key));
    }
    ++shard_counts[shard.entry];
  }
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].kind != EntryKind::kTensor && shard_counts[i] != 1) {
      return InvalidArgument("{}: a value or a file has exactly one shard", Quote(entries[i].key));
    }
  }
  return absl::OkStatus();
}

PlanDigests DigestPlan(const LocalPlan& plan, int rank, int world_size) {
  FieldHasher hasher;
  for (const Entry& entry : *plan.entries) {
    hasher.Add(entry.key);
    hasher.Add(static_cast<int>(entry.kind) << 16 | static_cast<int>(entry.dtype) << 8 |
               static_cast<int>(entry.may_differ) << 2 | static_cast<int>(entry.from_numpy) << 1 |
               static_cast<int>(entry.per_rank));
    hasher.Add(entry.shape);
    hasher.Add(entry.nesting);
    hasher.Add(entry.tied_to);
  }
  const Digest entries = hasher.Finish();

  hasher.Add(entries.encoded());
  hasher.Add(rank);
  hasher.Add(world_size);
  for (const EntryBox shard : plan.shards.All()) {
    hasher.Add(shard.entry);
    hasher.Add(shard.box.offsets);
    hasher.Add(shard.box.sizes);
  }
  return {entries, hasher.Finish()};
}

}  // namespace shardkeep
