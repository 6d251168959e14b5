#include "client/formats/import/folder_tree.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <utility>

#include "client/formats/original.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// A store may lie in the folder that is imported into it, and then changes throughout.
bool IsShardkeepFolder(const Path& path) {
  const std::string name = path.filename();
  return name == kRecordFolder || name.starts_with(kPartialPrefix) ||
         (IsPresent(path / "lock") && IsPresent(path / "catalog") && IsPresent(path / "manifests"));
}

class TreeWalk {
 public:
  TreeWalk(Path root, bool skip_caches) : root_(std::move(root)), skip_caches_(skip_caches) {}

  absl::StatusOr<FolderTree> Run() && {
    struct stat status = {};
    if (stat(root_.c_str(), &status) != 0) return FileError(root_, "open", errno);
    RETURN_IF_ERROR(Enter("", status));
    for (const auto& [kind, names] : ignored_) {
      tree_.notes.push_back(fmt::format("ignored {}: {}", kind, QuoteSome(names)));
    }
    return std::move(tree_);
  }

 private:
  using Identity = std::pair<dev_t, ino_t>;

  absl::Status Enter(const std::string& folder, const struct stat& status) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(root_ / folder));
    if (names.empty() && !folder.empty()) tree_.empty_folders.push_back(folder);
    ancestors_.emplace_back(status.st_dev, status.st_ino);
    for (const std::string& name : names) RETURN_IF_ERROR(Visit(Path(folder) / name));
    ancestors_.pop_back();
    return absl::OkStatus();
  }

  absl::Status Visit(const std::string& name) {
    RETURN_IF_ERROR(InFile(root_, ValidateFileName(name)));
    const Path path = root_ / name;
    struct stat status = {};
    if (stat(path.c_str(), &status) != 0) {
      if (errno != ENOENT && errno != ELOOP) return FileError(path, "open", errno);
      ignored_["links that lead nowhere"].push_back(name);
    } else if (S_ISREG(status.st_mode)) {
      tree_.files.push_back(name);
    } else if (!S_ISDIR(status.st_mode)) {
      ignored_["sockets, pipes and devices"].push_back(name);
    } else if (std::ranges::count(ancestors_, Identity(status.st_dev, status.st_ino)) > 0) {
      ignored_["links to a folder that holds them"].push_back(name);
    } else if (IsShardkeepFolder(path)) {
      ignored_["Shardkeep's own folders"].push_back(name);
    } else if (skip_caches_ && (path.filename() == ".git" || path.filename() == ".cache")) {
      ignored_["the folders of Git and of caches"].push_back(name);
    } else {
      return Enter(name, status);
    }
    return absl::OkStatus();
  }

  const Path root_;
  const bool skip_caches_;
  FolderTree tree_;
  std::vector<Identity> ancestors_;
  std::map<std::string_view, std::vector<std::string>> ignored_;
};

}  // namespace

absl::StatusOr<FolderTree> ListTree(const Path& folder, bool skip_caches) {
  return TreeWalk(folder, skip_caches).Run();
}

}  // namespace shardkeep::internal
