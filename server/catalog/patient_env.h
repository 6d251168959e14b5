// The real file system for RocksDB, except that it waits when the process is out of descriptors.
//
// RocksDB takes a file that a flush cannot open for a fatal fault, and refuses every write until it
// is reopened. Once it is open, only its background work opens files, and that can wait.
#pragma once

namespace rocksdb {
class Env;
}

namespace shardkeep::server {

rocksdb::Env* PatientEnv();

}  // namespace shardkeep::server
