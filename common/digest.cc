#include "common/digest.h"

#include <dlfcn.h>
#include <openssl/sha.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace shardkeep {
namespace {

constexpr char kXxh3Tag = 1;

// The library's plain entry points use only the baseline instruction set. Debian's build also has
// ones that choose the best. A process may have loaded a build that lacks those, such as conda's.
template <typename Function>
Function* Fastest(const char* name, Function* plain) {
  void* found = dlsym(RTLD_DEFAULT, name);
  return found != nullptr ? reinterpret_cast<Function*>(found) : plain;
}

std::array<char, Digest::kEncodedBytes> Encode(XXH128_hash_t hash) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, hash);
  std::array<char, Digest::kEncodedBytes> encoded = {kXxh3Tag};
  std::memcpy(&encoded[1], &canonical, sizeof canonical);
  return encoded;
}

}  // namespace

Digest Digest::Of(Bytes bytes) {
  static const auto kHash = Fastest("XXH3_128bits_dispatch", XXH3_128bits);
  Digest digest;
  digest.encoded_ = Encode(kHash(bytes.data(), bytes.size()));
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
  static const auto kUpdate = Fastest("XXH3_128bits_update_dispatch", XXH3_128bits_update);
  kUpdate(state_.get(), bytes.data(), bytes.size());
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
