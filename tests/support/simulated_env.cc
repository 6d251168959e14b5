#include "tests/support/simulated_env.h"

#include <rocksdb/env.h>

#include <algorithm>

namespace shardkeep::server {
namespace {

using rocksdb::EnvOptions;
using rocksdb::Slice;
using rocksdb::Status;

Status Translate(const absl::Status& status) {
  if (status.ok()) return Status::OK();
  if (absl::IsNotFound(status)) return Status::PathNotFound(status.ToString());
  if (absl::IsResourceExhausted(status)) return Status::NoSpace(status.ToString());
  return Status::IOError(status.ToString());
}

class Input final : public rocksdb::SequentialFile, public rocksdb::RandomAccessFile {
 public:
  explicit Input(std::unique_ptr<ReadableFile> file) : file_(std::move(file)) {}

  Status Read(uint64_t offset, size_t count, Slice* result, char* scratch) const override {
    offset = std::min<uint64_t>(offset, file_->size_bytes());
    *result = {scratch, std::min<size_t>(count, file_->size_bytes() - offset)};
    return Translate(
        file_->ReadAt(offset, std::as_writable_bytes(std::span(scratch, result->size()))));
  }
  Status Read(size_t count, Slice* result, char* scratch) override {
    Status status = Read(position_, count, result, scratch);
    position_ += result->size();
    return status;
  }
  Status Skip(uint64_t count) override {
    position_ += count;
    return Status::OK();
  }

 private:
  const std::unique_ptr<ReadableFile> file_;
  uint64_t position_ = 0;
};

class Output final : public rocksdb::WritableFile {
 public:
  explicit Output(std::unique_ptr<server::WritableFile> file) : file_(std::move(file)) {}

  using rocksdb::WritableFile::Append;
  Status Append(const Slice& data) override {
    size_bytes_ += data.size();
    return Translate(file_->Append(AsBytes(data.ToStringView())));
  }
  Status Sync() override { return Translate(file_->Sync()); }
  Status Flush() override { return Status::OK(); }
  Status Close() override { return Status::OK(); }
  uint64_t GetFileSize() override { return size_bytes_; }

 private:
  const std::unique_ptr<server::WritableFile> file_;
  uint64_t size_bytes_ = 0;
};

class Folder final : public rocksdb::Directory {
 public:
  Folder(SimulatedDisk& disk, std::string path) : disk_(disk), path_(std::move(path)) {}
  Status Fsync() override { return Translate(disk_.SyncDirectory(path_)); }
  Status Close() override { return Status::OK(); }

 private:
  SimulatedDisk& disk_;
  const std::string path_;
};

// Threads and clocks stay the real ones.
class SimulatedEnv final : public rocksdb::EnvWrapper {
 public:
  explicit SimulatedEnv(SimulatedDisk& disk) : EnvWrapper(Env::Default()), disk_(disk) {}

  const char* Name() const override { return "SimulatedEnv"; }

  Status NewSequentialFile(const std::string& path, std::unique_ptr<rocksdb::SequentialFile>* out,
                           const EnvOptions&) override {
    return OpenInput(path, out);
  }
  Status NewRandomAccessFile(const std::string& path,
                             std::unique_ptr<rocksdb::RandomAccessFile>* out,
                             const EnvOptions&) override {
    return OpenInput(path, out);
  }
  Status NewWritableFile(const std::string& path, std::unique_ptr<rocksdb::WritableFile>* out,
                         const EnvOptions&) override {
    if (FileExists(path).ok()) disk_.Remove(path).IgnoreError();
    auto file = disk_.Create(path);
    if (file.ok()) *out = std::make_unique<Output>(std::move(*file));
    return Translate(file.status());
  }
  Status NewDirectory(const std::string& path, std::unique_ptr<rocksdb::Directory>* out) override {
    *out = std::make_unique<Folder>(disk_, path);
    return Status::OK();
  }
  Status FileExists(const std::string& path) override {
    return disk_.Open(path).ok() ? Status::OK() : Status::NotFound();
  }
  Status GetChildren(const std::string& path, std::vector<std::string>* names) override {
    const auto files = disk_.List(path);
    if (!files.ok()) return Status::NotFound();
    names->clear();
    for (const FileInfo& file : *files) names->push_back(file.name);
    return Status::OK();
  }
  Status GetChildrenFileAttributes(const std::string& path,
                                   std::vector<FileAttributes>* out) override {
    // NOLINTNEXTLINE(bugprone-parent-virtual-call): the wrapper's would look at the real disk.
    return Env::GetChildrenFileAttributes(path, out);
  }
  Status GetFileSize(const std::string& path, uint64_t* size) override {
    const auto file = disk_.Open(path);
    if (file.ok()) *size = (*file)->size_bytes();
    return Translate(file.status());
  }
  Status GetFreeSpace(const std::string& path, uint64_t* bytes) override {
    *bytes = disk_.GetSpace(path)->free_bytes;
    return Status::OK();
  }
  Status DeleteFile(const std::string& path) override { return Translate(disk_.Remove(path)); }
  Status CreateDirIfMissing(const std::string& path) override {
    return Translate(disk_.MakeDirectory(path));
  }
  Status RenameFile(const std::string& path, const std::string& new_path) override {
    return Translate(disk_.Rename(path, new_path));
  }
  Status LockFile(const std::string&, rocksdb::FileLock** lock) override {
    *lock = &lock_;
    return Status::OK();
  }
  Status UnlockFile(rocksdb::FileLock*) override { return Status::OK(); }

 private:
  template <typename File>
  Status OpenInput(const std::string& path, std::unique_ptr<File>* out) {
    auto file = disk_.Open(path);
    if (file.ok()) *out = std::make_unique<Input>(std::move(*file));
    return Translate(file.status());
  }

  SimulatedDisk& disk_;
  rocksdb::FileLock lock_;
};

}  // namespace

std::shared_ptr<void> UseDisk(SimulatedDisk& disk, StoreOptions& options) {
  auto env = std::make_shared<SimulatedEnv>(disk);
  options.directory = SimulatedDisk::kRoot;
  options.files = &disk;
  options.catalog_files = env.get();
  return env;
}

}  // namespace shardkeep::server
