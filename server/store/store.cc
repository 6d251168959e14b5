#include "server/store/store.h"

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/bucket/bucket_blob_store.h"
#include "server/storage/descriptor.h"
#include "server/storage/local_blob_store.h"

namespace shardkeep::server {
namespace {

// The log can make the rows again, so a catalog that does not open is replaced. A power loss can do
// that to it: RocksDB names a new MANIFEST file in CURRENT before it syncs their directory.
absl::StatusOr<std::unique_ptr<Rows>> OpenRows(const StoreOptions& options) {
  const std::string catalog = options.directory + "/catalog";
  if (options.rebuild == StoreOptions::Rebuild::kNo) {
    absl::StatusOr<std::unique_ptr<Rows>> rows = Rows::Open(catalog, options.catalog_files);
    if (!absl::IsDataLoss(rows.status())) return rows;
    Log(Level::kWarning, "the catalog does not open; making it again from the log");
  }
  RETURN_IF_ERROR(Rows::Destroy(catalog, options.catalog_files));
  return Rows::Open(catalog, options.catalog_files);
}

// A bucket's server that is started without its flags must not become an empty local store.
absl::StatusOr<std::unique_ptr<BlobStore>> OpenDirectory(const StoreOptions& options) {
  FileSystem& files = *options.files;
  const auto found = files.List(options.directory);
  if (found.ok() && std::ranges::find(*found, "cache", &FileInfo::name) != found->end() &&
      absl::IsNotFound(files.List(options.directory + "/log").status())) {
    return InvalidArgument(
        "{} holds the cache of a bucket; give --object-store, or another --data-dir",
        Quote(WithRealPaths(options.directory)));
  }
  return OpenLocalBlobStore(files, options.directory, options.check_directory);
}

}  // namespace

Store::Store(const StoreOptions& options, std::unique_ptr<Metrics> counted,
             std::unique_ptr<BlobStore> opened_blobs, std::unique_ptr<Rows> opened_rows)
    : clock(*options.clock),
      start_time(clock.Wall()),
      metrics(std::move(counted)),
      blobs(std::move(opened_blobs)),
      rows(std::move(opened_rows)),
      catalog(*rows),
      ledger(*blobs, *rows, clock, options.records_per_snapshot),
      leases(ledger, clock, options.lease),
      contents(*blobs, catalog, leases, options.cache_bytes / 2),
      checkpoints(catalog, ledger, followers),
      inspector(*blobs, catalog, ledger, *metrics),
      plans(options.cache_bytes / 2),
      attempts(clock),
      saves({catalog, plans, contents, checkpoints, inspector, *metrics}, catalog, ledger, attempts,
            leases, clock),
      loads(contents, catalog, attempts, *metrics, clock) {}

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const StoreOptions& options) {
  using Rebuild = StoreOptions::Rebuild;
  auto metrics = std::make_unique<Metrics>();
  ASSIGN_OR_RETURN(std::unique_ptr<BlobStore> blobs,
                   options.bucket.url.empty()
                       ? OpenDirectory(options)
                       : OpenBucketBlobStore(options.bucket, options.directory, *metrics));
  ASSIGN_OR_RETURN(std::unique_ptr<Rows> rows, OpenRows(options));

  auto store =
      std::make_unique<Store>(options, std::move(metrics), std::move(blobs), std::move(rows));
  ASSIGN_OR_RETURN(const bool is_new, store->ledger.Start(options.rebuild == Rebuild::kSalvage
                                                              ? OnLogDamage::kSkip
                                                              : OnLogDamage::kRefuse));
  const absl::Time now = store->clock.Steady();
  store->collector = std::make_unique<Collector>(
      store->contents, store->checkpoints, store->catalog, store->ledger, store->leases,
      store->inspector, *store->metrics, store->clock, is_new ? now : now + options.lease);
  return store;
}

}  // namespace shardkeep::server
