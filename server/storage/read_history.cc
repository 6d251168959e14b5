#include "server/storage/read_history.h"

namespace shardkeep::server {

bool ReadHistory::NoteRead(PackId pack, int64_t offset_bytes, int64_t length_bytes) {
  const PackId group = pack.Group();
  if (length_bytes < kLargeBytes || wanted_twice_.Find(group)) return false;
  const auto stretches = packs_.Insert(pack, std::make_shared<Stretches>(), sizeof(Stretches));
  if (!stretches->read.at(offset_bytes / kLargeBytes).test_and_set()) return true;
  wanted_twice_.Insert(group, std::make_shared<std::monostate>(), 0);
  return false;
}

}  // namespace shardkeep::server
