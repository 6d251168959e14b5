#include "server/catalog/patient_env.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <cerrno>

#include "absl/time/clock.h"
#include "common/descriptors.h"
#include "server/base/logging.h"

namespace shardkeep::server {
namespace {

using rocksdb::FileOptions;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

constexpr absl::Duration kPause = absl::Milliseconds(50);

template <typename Open>
IOStatus Patiently(const Open& open) {
  for (bool first = true;; first = false) {
    errno = 0;
    IOStatus status = open();
    if (status.ok() || (errno != EMFILE && errno != ENFILE)) return status;
    if (first) {
      Log(Level::kWarning, "the catalog waits for a descriptor", {{"limit", DescriptorLimit()}});
    }
    absl::SleepFor(kPause);
  }
}

class PatientFileSystem final : public rocksdb::FileSystemWrapper {
 public:
  using FileSystemWrapper::FileSystemWrapper;

  const char* Name() const override { return "PatientFileSystem"; }

  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* out,
                             IODebugContext* debug) override {
    return Patiently([&] { return target()->NewSequentialFile(path, options, out, debug); });
  }
  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* out,
                               IODebugContext* debug) override {
    return Patiently([&] { return target()->NewRandomAccessFile(path, options, out, debug); });
  }
  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* out,
                           IODebugContext* debug) override {
    return Patiently([&] { return target()->NewWritableFile(path, options, out, debug); });
  }
  IOStatus NewDirectory(const std::string& path, const IOOptions& options,
                        std::unique_ptr<rocksdb::FSDirectory>* out,
                        IODebugContext* debug) override {
    return Patiently([&] { return target()->NewDirectory(path, options, out, debug); });
  }
};

}  // namespace

rocksdb::Env* PatientEnv() {
  // Never destroyed, like the default one that it wraps.
  static rocksdb::Env* const env =
      rocksdb::NewCompositeEnv(std::make_shared<PatientFileSystem>(rocksdb::FileSystem::Default()))
          .release();
  return env;
}

}  // namespace shardkeep::server
