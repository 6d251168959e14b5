// A disk in memory that knows what has been synced, under both the blobs and RocksDB.
//
// It promises only what POSIX does. A file's bytes are durable up to its last sync, and a
// directory's entries as of its last sync. A power loss keeps any part of the rest: a torn or
// garbled end of each file, and any subset of each directory's changes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/storage/file_system.h"

namespace shardkeep::server {

// Thread-safe. Paths lie under kRoot, which exists.
class SimulatedDisk final : public FileSystem {
 public:
  static constexpr std::string_view kRoot = "/simulated";

  // A change that is about to be made.
  struct Step {
    enum class Kind { kCreate, kAppend, kSync, kLink, kRemove, kSyncDirectory };
    Kind kind;
    std::string_view path;
    // For kSync, the file's bytes.
    std::string_view contents = {};
  };
  // Runs before each step, while nothing else can change the disk. An error fails the step, except
  // that CANCELLED skips it and reports success.
  using Hook = std::function<absl::Status(const Step&)>;

  SimulatedDisk();

  void SetHook(Hook hook);
  void SetCapacity(int64_t bytes);

  // What another process would find if this one were killed now: unsynced changes, still unsynced.
  std::unique_ptr<SimulatedDisk> AfterKill() const;
  // Seed 0 loses everything that was not synced.
  std::unique_ptr<SimulatedDisk> AfterPowerLoss(uint64_t seed) const;

  // Every regular file, by its full path.
  std::map<std::string, std::string> Files() const;
  // Reads of a file that is opened from now on fail, as on a bad sector.
  void MakeUnreadable(const std::string& path);
  // Replaces a file's bytes behind everyone's back.
  void Tamper(const std::string& path, std::string contents);

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(const std::string& path) override;
  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& path) override;
  absl::Status Link(const std::string& path, const std::string& new_path) override;
  absl::Status Remove(const std::string& path) override;
  absl::StatusOr<std::vector<FileInfo>> List(const std::string& directory) override;
  absl::Status MakeDirectory(const std::string& directory) override;
  absl::StatusOr<std::unique_ptr<Directory>> OpenDirectory(const std::string& directory) override;
  absl::StatusOr<Space> GetSpace(const std::string& directory) override;
  // Within one directory. It replaces `new_path`, atomically.
  absl::Status Rename(const std::string& path, const std::string& new_path);

 private:
  struct Node;
  class Writer;
  class Reader;
  class Folder;
  using Entries = std::map<std::string, std::shared_ptr<Node>>;

  absl::Status Do(const Step& step, const std::function<absl::Status()>& change);
  std::shared_ptr<Node> Find(const std::string& path) const;
  absl::Status Add(const std::string& path, std::shared_ptr<Node> node);
  void Change(const std::string& sibling, const Entries& change);
  void Walk(const std::string& path, const Node& node,
            const std::function<void(const std::string&, const Node&)>& visit) const;

  mutable std::recursive_mutex mu_;
  std::shared_ptr<Node> root_;
  Hook hook_;
  std::set<std::string> unreadable_;
  int64_t capacity_bytes_ = int64_t{1} << 40;
};

}  // namespace shardkeep::server
