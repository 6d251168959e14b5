#include "common/digest.h"

#include <openssl/sha.h>

// The plain entry points of Debian's library use only the baseline instruction set.
#ifdef SHARDKEEP_XXH_DISPATCH
#define XXH_DISPATCH_DISABLE_REPLACE
#include <xxh_x86dispatch.h>
// A process may have loaded another build of the library, such as conda's, which lacks these.
#pragma weak XXH3_128bits_dispatch
#pragma weak XXH3_128bits_update_dispatch
#define XXH_FASTEST(name) (name##_dispatch != nullptr ? name##_dispatch : (name))
#else
#include <xxhash.h>
#define XXH_FASTEST(name) (name)
#endif

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace shardkeep {
namespace {

constexpr char kXxh3Tag = 1;

std::array<char, Digest::kEncodedBytes> Encode(XXH128_hash_t hash) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, hash);
  std::array<char, Digest::kEncodedBytes> encoded = {kXxh3Tag};
  std::memcpy(&encoded[1], &canonical, sizeof canonical);
  return encoded;
}

}  // namespace

Digest Digest::Of(Bytes bytes) {
  Digest digest;
  digest.encoded_ = Encode(XXH_FASTEST(XXH3_128bits)(bytes.data(), bytes.size()));
  return digest;
}

absl::StatusOr<Digest> Digest::Decode(std::string_view encoded) {
  if (encoded.size() != kEncodedBytes || encoded[0] != kXxh3Tag) {
    return InvalidArgument("a digest must be the byte 1 followed by 16 bytes of XXH3-128");
  }
  Digest digest;
  std::ranges::copy(encoded, digest.encoded_.begin());
  return digest;
}

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  CHECK(XXH3_128bits_reset(state_.get()) == XXH_OK);
}

void Hasher::Add(Bytes bytes) {
  XXH_FASTEST(XXH3_128bits_update)(state_.get(), bytes.data(), bytes.size());
}

Digest Hasher::Finish() {
  Digest digest;
  digest.encoded_ = Encode(XXH3_128bits_digest(state_.get()));
  XXH3_128bits_reset(state_.get());
  return digest;
}

std::string Sha256(std::string_view bytes) {
  std::string hash(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(hash.data()));
  return hash;
}

}  // namespace shardkeep
