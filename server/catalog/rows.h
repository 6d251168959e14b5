// The catalog's sorted rows, in RocksDB.
//
// The log is the write-ahead log, so RocksDB's own is off: after a crash the rows are as they were
// at some earlier write, and the ledger replays the rest.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace rocksdb {
class DB;
class Env;
}  // namespace rocksdb

namespace shardkeep::server {

// No value means that the row is erased.
using RowChanges = std::map<std::string, std::optional<std::string>, std::less<>>;

// Thread-safe. Damage is DATA_LOSS.
class Rows {
 public:
  // Creates the database if the directory has none. A null `env` is the real file system.
  static absl::StatusOr<std::unique_ptr<Rows>> Open(const std::string& directory,
                                                    rocksdb::Env* env);
  static absl::Status Destroy(const std::string& directory, rocksdb::Env* env);

  explicit Rows(std::unique_ptr<rocksdb::DB> db);
  ~Rows();

  absl::StatusOr<std::optional<std::string>> Get(std::string_view key) const;

  // Visits the rows under `prefix` as of one moment, from `prefix + start` on, until `visit`
  // returns false. It is given each key without the prefix.
  using Visit = absl::FunctionRef<bool(std::string_view rest, std::string_view value)>;
  absl::Status Scan(std::string_view prefix, std::string_view start, Visit visit) const;

  // The value of the last row under `prefix`.
  absl::StatusOr<std::optional<std::string>> Last(std::string_view prefix) const;

  // All or nothing. Durable after the next Flush.
  absl::Status Write(const RowChanges& changes);
  absl::Status Flush();

 private:
  std::unique_ptr<rocksdb::DB> db_;
};

}  // namespace shardkeep::server
