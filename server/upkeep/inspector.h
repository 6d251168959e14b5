// Finds out which pieces of a pack are damaged, and records it so that no save reuses them.
#pragma once

#include <cstdint>
#include <optional>
#include <set>

#include "server/base/metrics.h"
#include "server/catalog/ledger.h"
#include "server/upkeep/pace.h"

namespace shardkeep {

struct Inspection {
  PieceSets damaged;
  int64_t read_bytes = 0;
};

// Thread-safe.
class Inspector {
 public:
  Inspector(BlobStore& blobs, const Catalog& catalog, Ledger& ledger, Metrics& metrics)
      : blobs_(blobs), catalog_(catalog), ledger_(ledger), metrics_(metrics) {}

  // Reads those of a pack's pieces from the disk. Gives nothing if the pack has been condemned.
  absl::StatusOr<std::optional<Inspection>> Inspect(const v1::PackRecord& pack,
                                                    const PieceSets& pieces, const Pace& pace);

  // The same for all its live pieces. Does nothing for a pack that the catalog does not know.
  absl::Status InspectLive(PackId pack, const Pace& pace = FullSpeed);

  // The same, if the pack is that project's.
  absl::Status InspectReported(std::string_view project, PackId pack);

  // Inspects the pack that holds an origin's pieces only if it is missing or has the wrong size.
  absl::Status Glance(PackId origin);

  // What is found of manifests is kept only in memory, since no save can reuse a damaged one.
  void NoteManifest(ManifestId id, bool damaged);
  // Leaves out those that have been collected since.
  absl::StatusOr<int64_t> CountDamagedManifests();

 private:
  absl::StatusOr<Inspection> Read(const v1::PackRecord& pack, const PieceSets& pieces,
                                  const Pace& pace);

  BlobStore& blobs_;
  const Catalog& catalog_;
  Ledger& ledger_;
  Metrics& metrics_;
  Mutex mu_;
  std::set<ManifestId> damaged_manifests_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep
