#include "server/catalog/rows.h"

#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/write_batch.h>

#include <cstdarg>
#include <vector>

#include "common/limits.h"
#include "common/status.h"
#include "server/catalog/patient_env.h"
#include "server/storage/descriptor.h"

namespace shardkeep::server {
namespace {

absl::Status Translate(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  const std::string text = WithRealPaths(status.ToString());
  if (status.IsNoSpace())
    return Error(absl::StatusCode::kResourceExhausted, "the catalog: {}", text);
  return Damaged("the catalog is unusable ({}); stop the server and run 'shardkeep-server rebuild'",
                 text);
}

// RocksDB's own log file grows without bound, and its errors come back as statuses anyway.
class Silence final : public rocksdb::Logger {
 public:
  using rocksdb::Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// An iterator that stays under one prefix, so that it never wades through others' erased rows.
class PrefixIterator {
 public:
  PrefixIterator(rocksdb::DB& db, std::string_view prefix) : lower_(prefix), end_(prefix) {
    while (end_.ends_with('\xff')) end_.pop_back();
    rocksdb::ReadOptions options;
    options.iterate_lower_bound = &lower_;
    if (!end_.empty()) {
      end_.back() = static_cast<char>(static_cast<unsigned char>(end_.back()) + 1);
      upper_ = end_;
      options.iterate_upper_bound = &upper_;
    }
    iterator_.reset(db.NewIterator(options));
  }

  rocksdb::Iterator* operator->() const { return iterator_.get(); }

 private:
  rocksdb::Slice lower_;
  std::string end_;
  rocksdb::Slice upper_;
  std::unique_ptr<rocksdb::Iterator> iterator_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Rows>> Rows::Open(const std::string& directory, rocksdb::Env* env) {
  rocksdb::Options options;
  options.env = env != nullptr ? env : PatientEnv();
  options.create_if_missing = true;
  options.info_log = std::make_shared<Silence>();
  options.write_buffer_size = 16 * kMiB;
  // Otherwise an empty catalog takes tens of megabytes.
  options.allow_fallocate = false;
  rocksdb::DB* db = nullptr;
  RETURN_IF_ERROR(Translate(rocksdb::DB::Open(options, directory, &db)));
  return std::make_unique<Rows>(std::unique_ptr<rocksdb::DB>(db));
}

// Not rocksdb::DestroyDB, which leaves the files whose names it does not know.
absl::Status Rows::Destroy(const std::string& directory, rocksdb::Env* env) {
  if (env == nullptr) env = rocksdb::Env::Default();
  std::vector<std::string> names;
  const rocksdb::Status listed = env->GetChildren(directory, &names);
  if (listed.IsNotFound()) return absl::OkStatus();
  RETURN_IF_ERROR(Translate(listed));
  for (const std::string& name : names) {
    RETURN_IF_ERROR(Translate(env->DeleteFile(fmt::format("{}/{}", directory, name))));
  }
  return absl::OkStatus();
}

Rows::Rows(std::unique_ptr<rocksdb::DB> db) : db_(std::move(db)) {}
Rows::~Rows() = default;

absl::StatusOr<std::optional<std::string>> Rows::Get(std::string_view key) const {
  std::string value;
  const rocksdb::Status status = db_->Get({}, key, &value);
  if (status.IsNotFound()) return std::nullopt;
  RETURN_IF_ERROR(Translate(status));
  return value;
}

absl::Status Rows::Scan(std::string_view prefix, std::string_view start, Visit visit) const {
  const PrefixIterator row(*db_, prefix);
  for (row->Seek(fmt::format("{}{}", prefix, start)); row->Valid(); row->Next()) {
    if (!visit(row->key().ToStringView().substr(prefix.size()), row->value().ToStringView())) break;
  }
  return Translate(row->status());
}

absl::StatusOr<std::optional<std::string>> Rows::Last(std::string_view prefix) const {
  const PrefixIterator row(*db_, prefix);
  row->SeekToLast();
  RETURN_IF_ERROR(Translate(row->status()));
  if (!row->Valid()) return std::nullopt;
  return row->value().ToString();
}

absl::Status Rows::Write(const RowChanges& changes) {
  rocksdb::WriteBatch batch;
  for (const auto& [key, value] : changes) {
    RETURN_IF_ERROR(Translate(value ? batch.Put(key, *value) : batch.Delete(key)));
  }
  rocksdb::WriteOptions options;
  options.disableWAL = true;
  const rocksdb::Status written = db_->Write(options, &batch);
  // A flush that ran out of space blocks writes until it is done again.
  if (written.IsNoSpace() && db_->Resume().ok()) return Translate(db_->Write(options, &batch));
  return Translate(written);
}

absl::Status Rows::Flush() { return Translate(db_->Flush({})); }

}  // namespace shardkeep::server
