// Snapshots of the catalog's rows, written and read a part at a time, so that they can be of any
// size.
//
// The last part has the snapshot's own name and is written last. So a snapshot whose name exists is
// whole, and a small one is a single blob.
#pragma once

#include <cstdint>

#include "common/limits.h"
#include "server/catalog/rows.h"
#include "server/storage/blob_store.h"

namespace shardkeep::server {

inline constexpr int64_t kSnapshotPartBytes = 16 * kMiB;

// Of the rows as they are at one moment. Returns the number of the last record that they reflect.
absl::StatusOr<uint64_t> WriteSnapshot(BlobStore& blobs, const Rows& rows,
                                       int64_t part_bytes = kSnapshotPartBytes);

// Reads all of it. DATA_LOSS or NOT_FOUND if any is lost.
absl::Status CheckSnapshot(BlobStore& blobs, uint64_t number);

// Replaces the rows with the snapshot's. Nothing is changed if it fails that check. If it is
// interrupted, the rows are as they were or else claim to reflect no record.
absl::Status RestoreSnapshot(BlobStore& blobs, uint64_t number, Rows& rows);

// Erases every row, and first the one that says which records they reflect.
absl::Status EraseAllRows(Rows& rows);

// With all their parts, and any parts that were left without a snapshot.
absl::Status DeleteSnapshotsBefore(BlobStore& blobs, uint64_t number);
// Only such parts, up to a record that this server has applied. Later ones may be a successor's.
absl::Status DeleteUnfinishedSnapshots(BlobStore& blobs, uint64_t through);

}  // namespace shardkeep::server
