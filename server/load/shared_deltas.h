// The answers that were formed lately for readers that hold an older version.
//
// When a version is published, many readers ask for the same elements since the same version. One
// of their calls does the work. If the version came as deltas, those spare it the older pieces.
#pragma once

#include <memory>
#include <string>

#include "common/delta.h"
#include "common/limits.h"
#include "common/lru_cache.h"
#include "server/base/metrics.h"
#include "server/load/piece_source.h"

namespace shardkeep::server {

struct DeltaAnswer {
  // With `is_delta`, it describes the elements that `bytes` lead to.
  PieceForm form;
  bool is_delta = false;
  std::string bytes;
};

// Thread-safe.
class SharedDeltas {
 public:
  // `asked` has `held`, and `read` is the rest of it. The answer may be compressed. Null if what is
  // held is no longer stored. Otherwise it fails as PieceSource::Produce does.
  absl::StatusOr<std::shared_ptr<const DeltaAnswer>> Get(const v1::PieceRead& asked,
                                                         const PieceRead& read, PieceSource& source,
                                                         Metrics& metrics);

  // Remembers a delta that a saver sent, and that gave the piece `after`.
  void NoteSaved(std::string_view project, const PieceForm& before, const PieceForm& after,
                 Bytes delta);

 private:
  // The saver's delta between the piece that `held` is of and the one that `read` is of, if the
  // same part of each is meant.
  std::optional<Delta> FindSaved(std::string_view project, const PieceRead& read,
                                 const HeldElements& held);

  LruCache<std::string, DeltaAnswer> answers_{128 * kMiB};
};

}  // namespace shardkeep::server
