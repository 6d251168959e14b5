// What an open checkpoint holds, and whether a load's targets fit it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/client.h"

namespace shardkeep::v1 {
class ListingPage;
}  // namespace shardkeep::v1

namespace shardkeep::internal {

class Listing {
 public:
  explicit Listing(const Member& member) : rank_(member.rank), world_size_(member.world_size) {}

  absl::Status Add(const v1::ListingPage& page);

  // These need the last page.
  const CheckpointInfo& info() const { return info_; }
  uint64_t manifest_id() const { return manifest_id_; }
  std::span<const StoredEntry> entries() const { return entries_; }
  // The entry id for each target, or every mismatch in one error.
  absl::StatusOr<std::vector<uint32_t>> Match(std::span<const LoadTarget> targets) const;

 private:
  static constexpr int kShared = -1;

  // A position in entries_. The error completes a sentence that starts with the key.
  absl::StatusOr<uint32_t> Find(const LoadTarget& target) const;

  int rank_;
  int world_size_;
  CheckpointInfo info_;
  uint64_t manifest_id_ = 0;
  std::vector<StoredEntry> entries_;
  std::vector<uint32_t> ids_;  // Ascending.
  // By key and owner. A per-rank key is also under kShared, for its first copy.
  absl::flat_hash_map<std::pair<std::string_view, int>, uint32_t> positions_;
};

}  // namespace shardkeep::internal
