// The identifiers of saves, manifests, packs and pieces.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "common/bytes.h"
#include "common/status.h"

namespace shardkeep::server {

enum class SaveId : uint64_t {};
enum class ManifestId : uint64_t {};

inline uint64_t Number(SaveId id) { return static_cast<uint64_t>(id); }
inline uint64_t Number(ManifestId id) { return static_cast<uint64_t>(id); }

// The part of a save's id that all its packs' ids have. The first byte is left out: a bucket limits
// the rate of requests to each prefix of its keys, so the packs differ there.
enum class SaveStem : uint64_t {};

inline SaveStem StemOf(SaveId id) { return SaveStem{Number(id) << 8 >> 8}; }
// Another id with the same stem.
inline SaveId Spread(SaveId id) { return SaveId{Number(id) ^ RandomId() << 56}; }

// Never reused. It names the save that wrote the pack, so that the collector can tell a pack that
// is still waiting for its commit from one that was abandoned.
struct PackId {
  SaveId save{};
  uint64_t nonce = 0;

  static PackId New(SaveId save) { return {save, RandomId()}; }

  static absl::StatusOr<PackId> Decode(std::string_view bytes) {
    if (bytes.size() != 16) return InvalidArgument("a pack id has 16 bytes, not {}", bytes.size());
    return PackId{SaveId{FromBigEndian(bytes.substr(0, 8))}, FromBigEndian(bytes.substr(8))};
  }
  // The same for all that one save wrote. A pack that compaction wrote is in a group of its own.
  PackId Group() const {
    return save == SaveId{} ? *this : PackId{SaveId{static_cast<uint64_t>(StemOf(save))}};
  }
  std::string Encode() const { return BigEndian(Number(save)) + BigEndian(nonce); }

  friend auto operator<=>(const PackId&, const PackId&) = default;
  template <typename H>
  friend H AbslHashValue(H hash, const PackId& id) {
    return H::combine(std::move(hash), id.save, id.nonce);
  }
};

// A piece is known for life by where it was first written, wherever compaction moves it.
struct PieceId {
  PackId origin;
  uint32_t slot = 0;

  friend auto operator<=>(const PieceId&, const PieceId&) = default;
  template <typename H>
  friend H AbslHashValue(H hash, const PieceId& id) {
    return H::combine(std::move(hash), id.origin, id.slot);
  }
};

}  // namespace shardkeep::server
