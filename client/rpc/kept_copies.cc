#include "client/rpc/kept_copies.h"

#include <utility>

namespace shardkeep::internal {

KeptPieces KeptCopies::Take(const Saver& saver, std::string_view plan_fingerprint) {
  const MutexLock lock(mu_);
  if (const auto own = copies_.find(saver); own != copies_.end()) {
    return std::exchange(own->second.pieces, {});
  }
  for (auto& [other, copy] : copies_) {
    const bool is_same_rank = other.group == saver.group && other.rank == saver.rank;
    if (is_same_rank && copy.plan_fingerprint == plan_fingerprint && !copy.pieces.empty()) {
      return std::exchange(copy.pieces, {});
    }
  }
  return {};
}

void KeptCopies::Put(const Saver& saver, std::string_view plan_fingerprint, KeptPieces pieces) {
  const MutexLock lock(mu_);
  copies_[saver] = {std::string(plan_fingerprint), std::move(pieces)};
}

}  // namespace shardkeep::internal
