// Checkpoints as the commits of a hub's repositories.
//
// A commit's hash is the checkpoint's version, and then a digest of its contents' id and of how
// they are laid out in files. So a hash means the same bytes on every gateway and in every release,
// or else it is not found.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "client/formats/export/outputs.h"
#include "client/web/caller.h"
#include "common/lru_cache.h"

namespace shardkeep::internal::web {

struct ServedFile {
  std::string path;
  int64_t bytes = 0;
  // 40 hex digits, which differ if the file's bytes do.
  std::string id;
};

// The folder that a checkpoint is served as: what `export --format hf --model-only` writes.
struct Revision {
  CheckpointInfo checkpoint;
  // 40 hex digits.
  std::string hash;
  // By path.
  std::vector<ServedFile> files;
  std::vector<std::string> notes;

  const ServedFile* Find(std::string_view path) const;
  // What to give a hub client: the checkpoint's name, unless that would mean something else.
  std::string Spelling() const;
  // The path on the gateway that gives this very file, or else is not found.
  std::string UrlOf(const ServedFile& file) const;
};

// One of a revision's files, and the checkpoint that its slices point into.
struct OpenFile {
  std::unique_ptr<Checkpoint> checkpoint;
  Output plan;
};

// The run that a repository's id means. A hub client allows an id one slash, so where no run has
// the id's own name, each "__" after that slash stands for another.
absl::StatusOr<std::string> RunOfRepository(const Caller& caller, const std::string& repository);
// The id for a run, if hub clients accept any.
std::optional<std::string> RepositoryOfRun(std::string_view run);

// Thread-safe. It remembers folders, but every call asks the server whether the caller may read the
// checkpoint, and whether that is still there.
class Revisions {
 public:
  // `name` is a hash, "main" for the latest, or a checkpoint's or a tag's name within the run.
  absl::StatusOr<std::shared_ptr<const Revision>> Find(const Caller& caller, const std::string& run,
                                                       const std::string& name);
  // `name` is RUN/NAME, RUN/TAG or RUN/latest.
  absl::StatusOr<std::shared_ptr<const Revision>> Find(const Caller& caller, std::string_view name);

  // NOT_FOUND if the checkpoint has been overwritten or deleted since.
  static absl::StatusOr<OpenFile> Open(const Caller& caller, const Revision& revision,
                                       const ServedFile& file);

 private:
  absl::StatusOr<std::shared_ptr<const Revision>> FindByHash(const Caller& caller,
                                                             const std::string& run,
                                                             const std::string& hash);

  // By run, version and contents' id.
  LruCache<std::tuple<std::string, uint64_t, uint64_t>, Revision> folders_{32 * kMiB};
  // The checkpoint's name, by run and hash.
  LruCache<std::pair<std::string, std::string>, std::string> names_{4 * kMiB};
};

}  // namespace shardkeep::internal::web
