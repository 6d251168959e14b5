// Output that appears under its final name only when it is complete and durable.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {

// Files are written in a hidden folder on the destination's file system, then renamed. Dropping
// this object removes whatever was not published.
//
// A single file or a new folder appears in one step. A folder that exists may be a mount point or
// hold the user's own files, so it is kept, and filled in an order that never shows a reader a mix
// of two exports: the earlier export is removed first, and the last of `names` arrives last.
//
// Names may come from a checkpoint that anyone wrote. None can lead outside the folder, either by
// its spelling or through a symbolic link that is already there.
class StagedOutput {
 public:
  // Both refuse at once if something is in the way and `force` is not set.
  static absl::StatusOr<std::unique_ptr<StagedOutput>> ForFile(const Path& file, bool force);
  // `rivals` are globs for files that a reader would take as part of this output, though it does
  // not write them: the shards of an earlier export. With `force` they are removed. Only the
  // last component of each is a pattern.
  static absl::StatusOr<std::unique_ptr<StagedOutput>> ForFolder(const Path& folder,
                                                                 std::vector<std::string> names,
                                                                 std::vector<std::string> rivals,
                                                                 bool force);

  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;
  ~StagedOutput();

  // Where to write one of the names. For a single file, that is the file's own name.
  Path PathOf(const std::string& name) const { return staging_ / "new" / name; }

  // Has Publish make a subfolder that none of the names is in.
  absl::Status AddEmptyFolder(const std::string& name);

  // Every name has been written and closed. OK survives power loss.
  absl::Status Publish();

 private:
  StagedOutput(Path folder, std::vector<std::string> names, std::vector<std::string> rivals,
               bool force);

  absl::Status Prepare();
  // The files to replace or remove, in the order to remove them. An error unless `force_`.
  absl::StatusOr<std::vector<std::string>> FilesInTheWay() const;
  absl::Status MakeEmptyFolders(const Path& root) const;
  absl::Status FillExistingFolder();

  const Path folder_;
  const std::vector<std::string> names_;
  const std::vector<std::string> rivals_;
  const bool force_;
  std::vector<std::string> empty_folders_;  // Each ends in a slash.
  bool folder_exists_ = false;
  Path staging_;
};

}  // namespace shardkeep::internal
