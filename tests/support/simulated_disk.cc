#include "tests/support/simulated_disk.h"

#include <algorithm>
#include <random>
#include <set>

#include "common/status.h"

namespace shardkeep::server {
namespace {

using Kind = SimulatedDisk::Step::Kind;
using Lock = std::lock_guard<std::recursive_mutex>;

std::string NameOf(const std::string& path) { return path.substr(path.rfind('/') + 1); }
std::string ParentOf(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

struct SimulatedDisk::Node {
  // A null node removes its name.
  static void Apply(const Entries& change, Entries& entries) {
    for (const auto& [name, node] : change) entries[name] = node;
    std::erase_if(entries, [](const auto& entry) { return entry.second == nullptr; });
  }

  // Copies a tree, keeping hard links. `alter` sees each copy before its children are copied.
  static std::shared_ptr<Node> Copy(const std::shared_ptr<Node>& node,
                                    const std::function<void(Node&)>& alter,
                                    std::map<const Node*, std::shared_ptr<Node>>& copies) {
    if (node == nullptr) return nullptr;
    std::shared_ptr<Node>& copy = copies[node.get()];
    if (copy) return copy;
    copy = std::make_shared<Node>(*node);
    alter(*copy);
    const auto copy_all = [&](Entries& all) {
      for (auto& [name, child] : all) child = Copy(child, alter, copies);
    };
    copy_all(copy->entries);
    copy_all(copy->synced_entries);
    std::ranges::for_each(copy->unsynced_changes, copy_all);
    return copy;
  }

  std::string_view contents() const { return std::string_view(*bytes).substr(0, size); }
  void Set(std::string replacement) {
    size = replacement.size();
    bytes = std::make_shared<const std::string>(std::move(replacement));
  }

  bool is_directory = false;
  // Copies of the disk share the bytes, of which the first `size` count.
  std::shared_ptr<const std::string> bytes = std::make_shared<const std::string>();
  size_t size = 0;
  size_t synced_size = 0;
  Entries entries;
  Entries synced_entries;
  std::vector<Entries> unsynced_changes;
};

class SimulatedDisk::Writer final : public WritableFile {
 public:
  Writer(SimulatedDisk& disk, std::string path, std::shared_ptr<Node> node)
      : disk_(disk), path_(std::move(path)), node_(std::move(node)) {}

  absl::Status Append(Bytes bytes) override {
    return disk_.Do({Kind::kAppend, path_}, [&] {
      if (disk_.GetSpace("")->free_bytes < std::ssize(bytes)) {
        return absl::ResourceExhaustedError("No space left on device");
      }
      node_->Set(std::string(node_->contents()).append(AsText(bytes)));
      return absl::OkStatus();
    });
  }

  absl::Status Sync() override {
    const Lock lock(disk_.mu_);
    const absl::Status synced = disk_.Do({Kind::kSync, path_, node_->contents()}, [&] {
      if (!failed_) node_->synced_size = node_->size;
      return absl::OkStatus();
    });
    failed_ |= !synced.ok();  // As on Linux, trying again succeeds and writes nothing.
    return synced;
  }

 private:
  SimulatedDisk& disk_;
  const std::string path_;
  const std::shared_ptr<Node> node_;
  bool failed_ = false;
};

class SimulatedDisk::Reader final : public ReadableFile {
 public:
  Reader(const Node& node, bool readable)
      : bytes_(node.bytes), contents_(node.contents()), readable_(readable) {}

  int64_t size_bytes() const override { return std::ssize(contents_); }
  absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const override {
    if (!readable_) return absl::InternalError("Input/output error");
    if (offset_bytes + std::ssize(out) > size_bytes()) return Damaged("the file is cut short");
    std::ranges::copy(AsBytes(contents_).subspan(offset_bytes, out.size()), out.begin());
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<const std::string> bytes_;
  const std::string_view contents_;
  const bool readable_;
};

SimulatedDisk::SimulatedDisk() : root_(std::make_shared<Node>(Node{.is_directory = true})) {}

void SimulatedDisk::SetHook(Hook hook) {
  const Lock lock(mu_);
  hook_ = std::move(hook);
}

void SimulatedDisk::SetCapacity(int64_t bytes) {
  const Lock lock(mu_);
  capacity_bytes_ = bytes;
}

std::unique_ptr<SimulatedDisk> SimulatedDisk::AfterKill() const {
  const Lock lock(mu_);
  auto disk = std::make_unique<SimulatedDisk>();
  std::map<const Node*, std::shared_ptr<Node>> copies;
  disk->root_ = Node::Copy(root_, [](Node&) {}, copies);
  return disk;
}

std::unique_ptr<SimulatedDisk> SimulatedDisk::AfterPowerLoss(uint64_t seed) const {
  constexpr size_t kMostGarbledBytes = 1 << 16;
  std::mt19937_64 random(seed);
  const auto lose = [&](Node& node) {
    for (const Entries& change : std::exchange(node.unsynced_changes, {})) {
      if (seed != 0 && random() % 2 == 0) Node::Apply(change, node.synced_entries);
    }
    node.entries = node.synced_entries;
    const size_t unsynced = node.size - node.synced_size;
    const size_t kept = seed == 0 ? 0 : std::min(unsynced, random() % (2 * unsynced + 1));
    node.size = node.synced_size + kept;
    if (kept > 0 && kept < kMostGarbledBytes && random() % 3 == 0) {
      // The size reached the disk, but the last blocks did not.
      const size_t zeros = 1 + random() % kept;
      node.Set(std::string(node.contents().substr(0, node.size - zeros)).append(zeros, '\0'));
    }
    node.synced_size = node.size;
  };
  const Lock lock(mu_);
  auto disk = std::make_unique<SimulatedDisk>();
  std::map<const Node*, std::shared_ptr<Node>> copies;
  disk->root_ = Node::Copy(root_, lose, copies);
  return disk;
}

void SimulatedDisk::Walk(const std::string& path, const Node& node,
                         const std::function<void(const std::string&, const Node&)>& visit) const {
  if (!node.is_directory) visit(path, node);
  for (const auto& [name, child] : node.entries) {
    Walk(fmt::format("{}/{}", path, name), *child, visit);
  }
}

std::map<std::string, std::string> SimulatedDisk::Files() const {
  const Lock lock(mu_);
  std::map<std::string, std::string> files;
  Walk(std::string(kRoot), *root_,
       [&](const std::string& path, const Node& node) { files[path] = node.contents(); });
  return files;
}

void SimulatedDisk::Tamper(const std::string& path, std::string contents) {
  const Lock lock(mu_);
  Node& node = *Find(path);
  node.Set(std::move(contents));
  node.synced_size = node.size;
}

absl::Status SimulatedDisk::Do(const Step& step, const std::function<absl::Status()>& change) {
  const Lock lock(mu_);
  const absl::Status verdict = hook_ ? hook_(step) : absl::OkStatus();
  if (verdict.ok()) return change();
  return absl::IsCancelled(verdict) ? absl::OkStatus() : verdict;
}

std::shared_ptr<SimulatedDisk::Node> SimulatedDisk::Find(const std::string& path) const {
  if (path.size() <= kRoot.size()) return path == kRoot ? root_ : nullptr;
  std::shared_ptr<Node> parent = Find(ParentOf(path));
  if (parent == nullptr || path.ends_with('/')) return parent;
  const auto found = parent->entries.find(NameOf(path));
  return found == parent->entries.end() ? nullptr : found->second;
}

void SimulatedDisk::Change(const std::string& sibling, const Entries& change) {
  Node& directory = *Find(ParentOf(sibling));
  Node::Apply(change, directory.entries);
  directory.unsynced_changes.push_back(change);
}

absl::Status SimulatedDisk::Add(const std::string& path, std::shared_ptr<Node> node) {
  if (!node || !Find(ParentOf(path))) return NotFound("cannot create {}", path);
  if (Find(path)) return absl::AlreadyExistsError(path);
  Change(path, {{NameOf(path), std::move(node)}});
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<WritableFile>> SimulatedDisk::Create(const std::string& path) {
  const auto node = std::make_shared<Node>();
  RETURN_IF_ERROR(Do({Kind::kCreate, path}, [&] { return Add(path, node); }));
  return std::make_unique<Writer>(*this, path, node);
}

absl::StatusOr<std::unique_ptr<ReadableFile>> SimulatedDisk::Open(const std::string& path) {
  const Lock lock(mu_);
  const std::shared_ptr<Node> node = Find(path);
  if (node == nullptr) return NotFound("there is no {}", path);
  return std::make_unique<Reader>(*node, !unreadable_.contains(path));
}

void SimulatedDisk::MakeUnreadable(const std::string& path) {
  const Lock lock(mu_);
  unreadable_.insert(path);
}

absl::Status SimulatedDisk::Link(const std::string& path, const std::string& new_path) {
  return Do({Kind::kLink, new_path}, [&] { return Add(new_path, Find(path)); });
}

absl::Status SimulatedDisk::Rename(const std::string& path, const std::string& new_path) {
  return Do({Kind::kLink, new_path}, [&] {
    if (!Find(path)) return NotFound("there is no {}", path);
    Change(path, {{NameOf(path), nullptr}, {NameOf(new_path), Find(path)}});
    return absl::OkStatus();
  });
}

absl::Status SimulatedDisk::Remove(const std::string& path) {
  return Do({Kind::kRemove, path}, [&] {
    if (!Find(path)) return NotFound("there is no {}", path);
    Change(path, {{NameOf(path), nullptr}});
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<FileInfo>> SimulatedDisk::List(const std::string& directory) {
  const Lock lock(mu_);
  const std::shared_ptr<Node> found = Find(directory);
  if (found == nullptr) return NotFound("there is no {}", directory);
  std::vector<FileInfo> files;
  for (const auto& [name, node] : found->entries) {
    if (!node->is_directory) files.push_back({name, static_cast<int64_t>(node->size)});
  }
  return files;
}

absl::Status SimulatedDisk::MakeDirectory(const std::string& directory) {
  const Lock lock(mu_);
  if (Find(directory)) return absl::OkStatus();
  return Do({Kind::kCreate, directory},
            [&] { return Add(directory, std::make_shared<Node>(Node{.is_directory = true})); });
}

class SimulatedDisk::Folder final : public Directory {
 public:
  Folder(SimulatedDisk& disk, std::string path) : disk_(disk), path_(std::move(path)) {}

  absl::Status Sync() override {
    return disk_.Do({Kind::kSyncDirectory, path_}, [&] {
      const std::shared_ptr<Node> node = disk_.Find(path_);
      if (node == nullptr) return NotFound("there is no {}", path_);
      node->synced_entries = node->entries;
      node->unsynced_changes.clear();
      return absl::OkStatus();
    });
  }

 private:
  SimulatedDisk& disk_;
  const std::string path_;
};

absl::StatusOr<std::unique_ptr<Directory>> SimulatedDisk::OpenDirectory(
    const std::string& directory) {
  return std::make_unique<Folder>(*this, directory);
}

absl::StatusOr<Space> SimulatedDisk::GetSpace(const std::string& /*directory*/) {
  const Lock lock(mu_);
  std::set<const Node*> counted;
  int64_t used_bytes = 0;
  Walk("", *root_, [&](const std::string&, const Node& node) {
    if (counted.insert(&node).second) used_bytes += static_cast<int64_t>(node.size);
  });
  return Space{capacity_bytes_, std::max<int64_t>(0, capacity_bytes_ - used_bytes)};
}

}  // namespace shardkeep::server
