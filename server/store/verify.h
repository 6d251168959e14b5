// Finds the checkpoints that cannot be loaded whole.
#pragma once

#include <span>
#include <vector>

#include "server/base/pace.h"
#include "server/store/store.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep::server {

// Reads the manifests of `scope` and each of their pieces once, from the disk. The result is by
// name, and has every checkpoint that shares what is damaged.
absl::StatusOr<std::vector<v1::Damage>> FindDamage(Store& store,
                                                   std::span<const v1::Checkpoint> scope,
                                                   const Pace& pace);

// Reads everything that is live and records what is damaged. It holds no lease for long, so it may
// be as slow as `pace` likes without holding up collection.
absl::Status Scrub(Store& store, const Pace& pace);

}  // namespace shardkeep::server
