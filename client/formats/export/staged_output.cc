#include "client/formats/export/staged_output.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <system_error>

#include "common/owned_fd.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

namespace fs = std::filesystem;

// A dangling link counts.
bool Exists(const Path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

Path ParentOf(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

absl::Status MakeFolders(const Path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? FileError(folder, "create the folder", error.value()) : absl::OkStatus();
}

absl::Status Sync(const Path& path) {
  const OwnedFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.is_open() || fsync(file.number()) != 0) return FileError(path, "sync", errno);
  return absl::OkStatus();
}

// Syncs `root` and the folders between it and each of `names`.
absl::Status SyncFolders(const Path& root, const std::vector<std::string>& names) {
  std::set<Path> folders = {root};
  for (Path name : names) {
    while (!(name = name.parent_path()).empty()) folders.insert(root / name);
  }
  for (const Path& folder : folders) RETURN_IF_ERROR(Sync(folder));
  return absl::OkStatus();
}

absl::Status Rename(const Path& from, const Path& to, bool replace) {
  int result =
      renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), replace ? 0 : RENAME_NOREPLACE);
  if (result != 0 && errno == EINVAL) {  // NFS and Lustre cannot refuse atomically.
    if (Exists(to)) return FileError(to, "create", EEXIST);
    result = rename(from.c_str(), to.c_str());
  }
  return result == 0 ? absl::OkStatus() : FileError(to, "create", errno);
}

absl::Status ValidateNames(const std::vector<std::string>& names) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    RETURN_IF_ERROR(ValidateFileName(name));
    if (!seen.insert(name).second) {
      return InvalidArgument("two files of the export would be named {}", Quote(name));
    }
  }
  for (const std::string& name : names) {
    for (Path above = name; !(above = above.parent_path()).empty();) {
      if (seen.contains(above.native())) {
        return InvalidArgument("{} would be both a file and a folder", Quote(above.native()));
      }
    }
  }
  return absl::OkStatus();
}

// That the way to `name` meets no file, and no link, which could lead out of `folder`.
absl::Status ValidateFolders(const Path& folder, Path name) {
  std::error_code error;
  while (!(name = name.parent_path()).empty()) {
    if (fs::is_symlink(folder / name, error)) {
      return InFile(folder / name, InvalidArgument("will not write through a symbolic link"));
    }
    if (Exists(folder / name) && !IsFolder(folder / name)) {
      return FileError(folder / name, "create the folder", ENOTDIR);
    }
  }
  return absl::OkStatus();
}

// That, and that writing `name` would not replace a folder.
absl::Status ValidatePlace(const Path& folder, const Path& name) {
  if (IsFolder(folder / name)) return FileError(folder / name, "write", EISDIR);
  return ValidateFolders(folder, name);
}

}  // namespace

StagedOutput::StagedOutput(Path folder, std::vector<std::string> names,
                           std::vector<std::string> rivals, bool force)
    : folder_(std::move(folder)),
      names_(std::move(names)),
      rivals_(std::move(rivals)),
      force_(force) {}

StagedOutput::~StagedOutput() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
}

absl::StatusOr<std::unique_ptr<StagedOutput>> StagedOutput::ForFile(const Path& file, bool force) {
  RETURN_IF_ERROR(CheckLocal(file));
  std::error_code error;
  if (!file.has_filename() || fs::is_directory(file, error) || fs::is_other(file, error)) {
    return InFile(file, InvalidArgument("this format is one regular file; give that file's path"));
  }
  RETURN_IF_ERROR(MakeFolders(ParentOf(file)));
  return ForFolder(ParentOf(file), {file.filename()}, {}, force);
}

absl::StatusOr<std::unique_ptr<StagedOutput>> StagedOutput::ForFolder(
    const Path& folder, std::vector<std::string> names, std::vector<std::string> rivals,
    bool force) {
  RETURN_IF_ERROR(CheckLocal(folder));
  if (folder.empty()) return InvalidArgument("the path to write to is empty");
  RETURN_IF_ERROR(ValidateNames(names));
  for (const std::string& rival : rivals) RETURN_IF_ERROR(ValidateFileName(rival));
  std::unique_ptr<StagedOutput> output(
      new StagedOutput(folder.has_filename() ? folder : folder.parent_path(), std::move(names),
                       std::move(rivals), force));
  RETURN_IF_ERROR(output->Prepare());
  return output;
}

absl::Status StagedOutput::Prepare() {
  folder_exists_ = Exists(folder_);
  if (folder_exists_) RETURN_IF_ERROR(FilesInTheWay().status());

  const Path home = folder_exists_ ? folder_ : ParentOf(folder_);
  RETURN_IF_ERROR(MakeFolders(home));
  std::string pattern = home / (std::string(kPartialPrefix) + "XXXXXX");
  if (mkdtemp(pattern.data()) == nullptr) return FileError(home, "write", errno);
  staging_ = pattern;
  // One level down, because mkdtemp's folder is private and the published one should follow umask.
  RETURN_IF_ERROR(MakeFolders(PathOf("")));
  for (const std::string& name : names_) RETURN_IF_ERROR(MakeFolders(PathOf(name).parent_path()));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> StagedOutput::FilesInTheWay() const {
  RETURN_IF_ERROR(ListFolder(folder_).status());
  std::vector<std::string> found;
  std::set<std::string> seen;
  const auto add = [&](const std::string& name) {
    if (Exists(folder_ / name) && seen.insert(name).second) found.push_back(name);
    return ValidatePlace(folder_, name);
  };
  for (auto name = names_.rbegin(); name != names_.rend(); ++name) RETURN_IF_ERROR(add(*name));
  for (const Path rival : rivals_) {
    const Path subfolder = rival.parent_path();
    if (!IsFolder(folder_ / subfolder)) continue;
    ASSIGN_OR_RETURN(const std::vector<std::string> present, ListFolder(folder_ / subfolder));
    for (const std::string& name : present) {
      if (MatchesGlob(rival.filename(), name)) RETURN_IF_ERROR(add(subfolder / name));
    }
  }
  if (found.empty() || force_) return found;
  return InFile(folder_,
                Error(absl::StatusCode::kAlreadyExists,
                      "already holds {}; to replace that, pass --force, or force=True in Python",
                      QuoteSome(found)));
}

absl::Status StagedOutput::AddEmptyFolder(const std::string& name) {
  RETURN_IF_ERROR(ValidateFileName(name));
  empty_folders_.push_back(name + "/");
  return absl::OkStatus();
}

absl::Status StagedOutput::MakeEmptyFolders(const Path& root) const {
  for (const std::string& name : empty_folders_) {
    RETURN_IF_ERROR(ValidateFolders(root, name));
    RETURN_IF_ERROR(MakeFolders(root / name));
  }
  return empty_folders_.empty() ? absl::OkStatus() : SyncFolders(root, empty_folders_);
}

absl::Status StagedOutput::Publish() {
  for (const std::string& name : names_) RETURN_IF_ERROR(Sync(PathOf(name)));
  RETURN_IF_ERROR(MakeEmptyFolders(folder_exists_ ? folder_ : PathOf("")));
  if (folder_exists_) return FillExistingFolder();
  RETURN_IF_ERROR(SyncFolders(PathOf(""), names_));
  RETURN_IF_ERROR(Rename(PathOf(""), folder_, /*replace=*/false));
  return Sync(ParentOf(folder_));
}

absl::Status StagedOutput::FillExistingFolder() {
  ASSIGN_OR_RETURN(const std::vector<std::string> old, FilesInTheWay());
  const bool renaming_replaces_all = names_.size() == 1 && old == names_;
  if (!old.empty() && !renaming_replaces_all) {
    for (const std::string& name : old) {
      if (unlink((folder_ / name).c_str()) != 0) return FileError(folder_ / name, "remove", errno);
    }
    RETURN_IF_ERROR(SyncFolders(folder_, old));
  }
  for (const std::string& name : names_) {
    RETURN_IF_ERROR(MakeFolders((folder_ / name).parent_path()));
    if (&name == &names_.back()) RETURN_IF_ERROR(SyncFolders(folder_, names_));
    RETURN_IF_ERROR(Rename(PathOf(name), folder_ / name, force_));
  }
  return SyncFolders(folder_, names_);
}

}  // namespace shardkeep::internal
