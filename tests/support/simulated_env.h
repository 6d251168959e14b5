// Puts RocksDB on a simulated disk.
#pragma once

#include <memory>

#include "server/store/store_options.h"
#include "tests/support/simulated_disk.h"

namespace shardkeep::server {

// Points `options` at the disk. Keep the result for as long as the store.
std::shared_ptr<void> UseDisk(SimulatedDisk& disk, StoreOptions& options);

}  // namespace shardkeep::server
