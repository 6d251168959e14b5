#include "server/catalog/pack_indexes.h"

#include "common/status.h"
#include "server/storage/blob_names.h"

namespace shardkeep::server {
namespace {

int64_t IndexBytes(const PackIndex& index) {
  return std::ssize(index.pieces()) * sizeof(PackedPiece);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const PackIndex>> PackIndexes::Get(std::string_view project,
                                                                  PackId origin) {
  for (std::optional<PackId> tried;;) {
    ASSIGN_OR_RETURN(const PackId home, catalog_.HomeOf(origin));
    const std::string name = PackName(project, home);
    if (std::exchange(tried, home) == home) return Damaged("{} is gone", name);
    const auto read = [&]() -> absl::StatusOr<std::shared_ptr<const PackIndex>> {
      ASSIGN_OR_RETURN(PackIndex index, PackIndex::Read(blobs_, project, home));
      return std::make_shared<const PackIndex>(std::move(index));
    };
    absl::StatusOr<std::shared_ptr<const PackIndex>> index =
        cache_.FindOrLoad(name, read, IndexBytes);
    if (!absl::IsNotFound(index.status())) return index;  // Compaction may just have replaced it.
  }
}

void PackIndexes::Remember(const std::shared_ptr<const PackIndex>& index, int64_t pieces_in_set) {
  if (std::cmp_greater(pieces_in_set * sizeof(PackedPiece), cache_bytes_)) return;
  cache_.Insert(index->name(), index, IndexBytes(*index));
}

std::shared_ptr<const PackIndex> PackIndexes::FindCached(std::string_view project, PackId origin) {
  const absl::StatusOr<PackId> home = catalog_.HomeOf(origin);
  return home.ok() ? cache_.Find(PackName(project, *home)) : nullptr;
}

}  // namespace shardkeep::server
