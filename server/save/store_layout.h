// Stores a large layout once for all the checkpoints that have it.
//
// It becomes pieces in a pack, as a tensor would. So the collector, compaction and the scrub look
// after it with no rule of their own. There are two copies, because one flipped bit must not cost a
// run every checkpoint that it could fall back on.
#pragma once

#include <vector>

#include "server/catalog/inspector.h"
#include "server/save/assignment.h"

namespace shardkeep::server {

struct LayoutHome {
  StoredLayout stored;
  // For the copies that had to be written. They are durable, and under the save's lease.
  std::vector<v1::PackRecord> new_packs = {};
};

absl::StatusOr<LayoutHome> StoreLayout(const SavePlan& save, const Catalog& catalog,
                                       Inspector& inspector, BlobStore& blobs);

}  // namespace shardkeep::server
