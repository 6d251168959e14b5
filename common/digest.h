// Digests of pieces, plans and stored records.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/bytes.h"

struct XXH3_state_s;

namespace shardkeep {

// XXH3-128. It catches accidents only: collisions can be crafted, so a digest never identifies
// data across keys or projects.
class Digest {
 public:
  // An algorithm tag, then the hash in big-endian order.
  static constexpr size_t kEncodedBytes = 17;

  static Digest Of(Bytes bytes);
  static absl::StatusOr<Digest> Decode(std::string_view encoded);

  std::string_view encoded() const { return {encoded_.data(), encoded_.size()}; }

  friend bool operator==(const Digest&, const Digest&) = default;

 private:
  friend class Hasher;
  std::array<char, kEncodedBytes> encoded_{};
};

// Small enough to stay in the CPU's cache between being copied and being hashed.
inline constexpr size_t kHashedAtOnceBytes = 256 << 10;

// Digests bytes that arrive in parts.
class Hasher {
 public:
  Hasher();
  void Add(Bytes bytes);
  // Also starts afresh.
  Digest Finish();

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// For identifiers that must hold against crafted input. 32 bytes.
std::string Sha256(std::string_view bytes);

}  // namespace shardkeep
