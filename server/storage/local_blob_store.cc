// A blob is written under tmp/, synced, and then linked to its name: a link fails if the name is
// taken, where a rename would replace it.
//
// After a failed sync the kernel may have dropped the unwritten pages and will report success next
// time, so the store stops writing until it is reopened.
//
// Two things keep a full disk from blocking the deletions that would empty it. Most writes leave
// a reserve free, and if something else takes that, those that may use it give up a ballast file.
#include "server/storage/local_blob_store.h"

#include <algorithm>
#include <utility>

#include "common/limits.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/storage/blob_names.h"

namespace shardkeep::server {
namespace {

constexpr std::string_view kTemporaryFolder = "tmp";
constexpr int64_t kPackBytes = 128 * kMiB;
constexpr int64_t kBallastBytes = 8 * kMiB;

int64_t ReserveBytes(const Space& space) { return std::min(512 * kMiB, space.capacity_bytes / 16); }

class LocalBlobStore final : public BlobStore {
 public:
  LocalBlobStore(FileSystem& files, std::string root, std::function<absl::Status()> check_root)
      : files_(files), root_(std::move(root)), check_root_(std::move(check_root)) {}

  // Cleaners of scratch space remove folders that are empty, as all but the log's can be.
  template <typename Use>
  std::invoke_result_t<Use> WithFolders(const Use& use) {
    auto result = use();
    if (!absl::IsNotFound(result.status())) return result;
    RETURN_IF_ERROR(CheckWritable());
    if (const absl::Status log = files_.OpenDirectory(Path(kLogFolder)).status(); !log.ok()) {
      return absl::IsNotFound(log) ? absl::InternalError(log.message()) : log;
    }
    ASSIGN_OR_RETURN(const std::unique_ptr<Directory> root, files_.OpenDirectory(root_));
    RETURN_IF_ERROR(files_.MakeDirectory(Path(kTemporaryFolder)));
    for (const std::string_view folder : kBlobFolders)
      RETURN_IF_ERROR(files_.MakeDirectory(Path(folder)));
    RETURN_IF_ERROR(StopUnless(root->Sync()));
    return use();
  }

  absl::Status Recover() {
    RETURN_IF_ERROR(files_.MakeDirectory(Path(kTemporaryFolder)));
    ASSIGN_OR_RETURN(const std::vector<FileInfo> unfinished, List(kTemporaryFolder));
    for (const FileInfo& file : unfinished) RETURN_IF_ERROR(Delete(file.name));
    RETURN_IF_ERROR(MakeRoom(Reserve::kMayUse, 0));  // Opening the catalog writes to it.
    // A killed server may have linked a blob and not synced its name. We are about to rely on it.
    for (const std::string_view folder : kBlobFolders) {
      RETURN_IF_ERROR(files_.MakeDirectory(Path(folder)));
      RETURN_IF_ERROR(files_.SyncDirectory(Path(folder)));
    }
    return files_.SyncDirectory(root_);
  }

  absl::StatusOr<std::unique_ptr<BlobWriter>> Create(const std::string& name,
                                                     Reserve reserve) override {
    RETURN_IF_ERROR(CheckWritable());
    RETURN_IF_ERROR(MakeRoom(reserve, 0));
    std::string temporary = Path(fmt::format("{}/{:016x}", kTemporaryFolder, RandomId()));
    ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> file,
                     WithFolders([&] { return files_.Create(temporary); }));
    return std::make_unique<Writer>(*this, name, reserve, std::move(temporary), std::move(file));
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& name) override {
    return files_.Open(Path(name));
  }

  absl::StatusOr<std::vector<FileInfo>> List(std::string_view folder) override {
    ASSIGN_OR_RETURN(std::vector<FileInfo> blobs,
                     WithFolders([&] { return files_.List(Path(folder)); }));
    for (FileInfo& blob : blobs) blob.name = fmt::format("{}/{}", folder, blob.name);
    std::ranges::sort(blobs, {}, &FileInfo::name);
    return blobs;
  }

  absl::Status Delete(const std::string& name) override {
    RETURN_IF_ERROR(CheckWritable());
    const absl::Status removed = files_.Remove(Path(name));
    return absl::IsNotFound(removed) ? absl::OkStatus() : removed;
  }

  absl::StatusOr<Space> GetSpace() override { return files_.GetSpace(root_); }

  const Waits& waits() const override { return waits_; }
  int64_t pack_bytes() const override { return kPackBytes; }

  absl::Status Health() override {
    const MutexLock lock(mu_);
    return fault_;
  }

 private:
  class Writer final : public BlobWriter {
   public:
    Writer(LocalBlobStore& store, std::string name, Reserve reserve, std::string temporary,
           std::unique_ptr<WritableFile> file)
        : store_(store),
          name_(std::move(name)),
          reserve_(reserve),
          temporary_(std::move(temporary)),
          file_(std::move(file)) {}

    ~Writer() override { store_.files_.Remove(temporary_).IgnoreError(); }

    // Even aligned bytes are copied, which costs less than writing from small pages.
    absl::Status Append(Bytes bytes) override {
      return AppendFrom(bytes.size(), [&](MutableBytes room) {
        CopyBytes(std::exchange(bytes, bytes.subspan(room.size())).first(room.size()), room.data());
        return absl::OkStatus();
      });
    }

    absl::Status AppendFrom(size_t length_bytes, Fill fill) override {
      while (length_bytes > 0) {
        const size_t taken = std::min<size_t>(length_bytes, kHugePageBytes - buffered_bytes_);
        RETURN_IF_ERROR(fill({buffer_.get() + buffered_bytes_, taken}));
        buffered_bytes_ += taken;
        length_bytes -= taken;
        if (buffered_bytes_ == kHugePageBytes) RETURN_IF_ERROR(Flush());
      }
      return absl::OkStatus();
    }

    absl::Status Commit() override {
      const Waits::Scope waiting(store_.waits_);
      RETURN_IF_ERROR(Flush());
      const absl::Status synced = file_->Sync();
      // With delayed allocation a sync can run out of space. Only this file is then in doubt.
      if (absl::IsResourceExhausted(synced)) return synced;
      RETURN_IF_ERROR(store_.StopUnless(synced));
      RETURN_IF_ERROR(store_.CheckWritable());
      // Opened first: once the blob has its name, any failure leaves it in doubt.
      ASSIGN_OR_RETURN(const std::unique_ptr<Directory> folder, store_.WithFolders([&] {
        return store_.files_.OpenDirectory(store_.Path(name_.substr(0, name_.find('/'))));
      }));
      RETURN_IF_ERROR(store_.files_.Link(temporary_, store_.Path(name_)));
      return store_.StopUnless(folder->Sync());
    }

   private:
    absl::Status Flush() {
      if (buffered_bytes_ == 0) return absl::OkStatus();
      const Waits::Scope waiting(store_.waits_);
      RETURN_IF_ERROR(store_.MakeRoom(reserve_, buffered_bytes_));
      return file_->Append({buffer_.get(), static_cast<size_t>(std::exchange(buffered_bytes_, 0))});
    }

    LocalBlobStore& store_;
    const std::string name_;
    const Reserve reserve_;
    const std::string temporary_;
    const std::unique_ptr<WritableFile> file_;
    const std::shared_ptr<std::byte[]> buffer_ = TakeFrameBuffer();
    int64_t buffered_bytes_ = 0;
  };

  std::string Path(std::string_view name) const { return fmt::format("{}/{}", root_, name); }

  absl::Status CheckWritable() {
    RETURN_IF_ERROR(Health());
    return check_root_();
  }

  // Also fails if another write has already stopped the store.
  absl::Status StopUnless(const absl::Status& synced) {
    const MutexLock lock(mu_);
    if (!synced.ok() && fault_.ok()) {
      fault_ =
          Error({Reason::kReadOnly},
                "the server is read-only after a failed sync ({}); check its disk and restart it",
                Message(synced));
      Log(Level::kError, "stopped writing", {{"error", synced}});
    }
    return fault_;
  }

  absl::Status MakeRoom(Reserve reserve, int64_t bytes) {
    ASSIGN_OR_RETURN(const Space space, GetSpace());
    const int64_t left_bytes = space.free_bytes - bytes;
    if (reserve == Reserve::kMayUse) {
      if (left_bytes < kMiB) DropBallast();
      return absl::OkStatus();
    }
    if (left_bytes < ReserveBytes(space)) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "the server's disk is full ({} free, and it keeps {} in reserve); delete "
                   "checkpoints and run 'shardkeep gc'",
                   HumanBytes(space.free_bytes), HumanBytes(ReserveBytes(space)));
    }
    if (bytes == 0 && left_bytes > ReserveBytes(space) + 2 * kBallastBytes) LayBallast();
    return absl::OkStatus();
  }

  // The ballast is a convenience, so failures here are left for the real write to report.
  void LayBallast() {
    const MutexLock lock(ballast_mu_);
    if (std::exchange(has_ballast_, true)) return;
    const absl::StatusOr<std::unique_ptr<WritableFile>> file = files_.Create(Path(kBallastName));
    if (file.ok()) (*file)->Append(AsBytes(std::string(kBallastBytes, '\0'))).IgnoreError();
  }

  void DropBallast() {
    const MutexLock lock(ballast_mu_);
    files_.Remove(Path(kBallastName)).IgnoreError();
    has_ballast_ = false;
  }

  FileSystem& files_;
  const std::string root_;
  const std::function<absl::Status()> check_root_;
  Waits waits_{"its disk"};
  Mutex mu_;
  absl::Status fault_ ABSL_GUARDED_BY(mu_);
  Mutex ballast_mu_;
  bool has_ballast_ ABSL_GUARDED_BY(ballast_mu_) = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<BlobStore>> OpenLocalBlobStore(
    FileSystem& files, const std::string& directory,
    std::function<absl::Status()> check_directory) {
  auto store = std::make_unique<LocalBlobStore>(files, directory, std::move(check_directory));
  RETURN_IF_ERROR(store->Recover());
  return store;
}

}  // namespace shardkeep::server
