#include "server/upkeep/collector.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "server/base/logging.h"
#include "server/base/threads.h"
#include "server/storage/blob_names.h"
#include "server/upkeep/fragments.h"

namespace shardkeep::server {
namespace {

// So packs take at most 1.25 times their live bytes, and a byte is rewritten for each quarter byte
// freed at worst.
constexpr double kSparseBelow = 0.8;
constexpr size_t kDeletionsAtOnce = 128;

absl::StatusOr<bool> HasDamage(const Catalog& catalog, const v1::PackRecord& pack) {
  std::vector<std::string> origins(pack.origin_pack_ids().begin(), pack.origin_pack_ids().end());
  origins.push_back(pack.pack_id());
  for (const std::string& encoded : origins) {
    ASSIGN_OR_RETURN(const PackId origin, PackId::Decode(encoded));
    ASSIGN_OR_RETURN(const SlotSet damaged, catalog.DamagedSlots(origin));
    if (!damaged.empty()) return true;
  }
  return false;
}

}  // namespace

absl::StatusOr<Collection> Collector::Collect(Reach reach, bool dry_run, const Pace& pace,
                                              absl::Duration turn) {
  ++running_;
  const MutexLock lock(mu_);
  absl::StatusOr<Collection> result = Run(reach, dry_run, pace, turn);
  --running_;
  if (result.ok() && !dry_run && result->freed_bytes + result->moved_bytes > 0) {
    metrics_.collected_bytes += result->freed_bytes;
    metrics_.compacted_bytes += result->moved_bytes;
    Log(Level::kInfo, "collected",
        {{"freed_bytes", result->freed_bytes}, {"moved_bytes", result->moved_bytes}});
  }
  return result;
}

absl::StatusOr<Collection> Collector::Run(Reach reach, bool dry_run, const Pace& pace,
                                          absl::Duration turn) {
  if (const absl::Time now = clock_.Steady(); now < not_before_) {
    return Collection{.wait = not_before_ - now};
  }
  RETURN_IF_ERROR(ledger_.Health());
  ASSIGN_OR_RETURN(const v1::AppliedRow applied, catalog_.Applied());
  if (applied.salvaged()) {
    return absl::FailedPreconditionError(
        "this store was salvaged from a damaged log, so what is live is not fully known and "
        "nothing is collected; move its checkpoints to a new store");
  }
  Pass pass{.dry_run = dry_run, .turn_end = clock_.Steady() + turn};
  if (!dry_run) pass.packs.swap(postponed_);
  RETURN_IF_ERROR(CondemnManifests(pass));
  if (reach == Reach::kEverything) {
    RETURN_IF_ERROR(CondemnOrphans(pass));
    ASSIGN_OR_RETURN(const std::vector<PackId> all, catalog_.AllPacks());
    pass.packs.insert(all.begin(), all.end());
  }
  RETURN_IF_ERROR(FindFragments(reach, pass));
  RETURN_IF_ERROR(CondemnEmptyPacks(pass));
  // Before compaction, which needs room.
  if (!dry_run && (reach == Reach::kEverything || !pass.manifests.empty())) {
    RETURN_IF_ERROR(DeleteCondemned(pace));
  }
  RETURN_IF_ERROR(CompactSparsePacks(pass, pace));
  return pass.result;
}

absl::Status Collector::AppendClaiming(absl::FunctionRef<absl::Status(v1::LogRecord&)> decide) {
  RETURN_IF_ERROR(ledger_.Append(Reserve::kMayUse, decide));
  leases_.DropClaims();
  return absl::OkStatus();
}

absl::Status Collector::CondemnManifests(Pass& pass) {
  RETURN_IF_ERROR(AppendClaiming([&](v1::LogRecord& record) {
    ASSIGN_OR_RETURN(pass.manifests, catalog_.UnnamedManifests());
    std::erase_if(pass.manifests, [&](ManifestId id) { return !leases_.Claim(id); });
    for (const ManifestId id : pass.manifests) {
      ASSIGN_OR_RETURN(const std::optional<v1::ManifestRow> row, catalog_.FindManifest(id));
      if (!row || row->references() > 0)
        return absl::InternalError("the catalog contradicts itself");
      ASSIGN_OR_RETURN(const std::set<PackId> homes, catalog_.HomesOf(*row));
      pass.packs.insert(homes.begin(), homes.end());
      if (!pass.dry_run) record.mutable_condemn()->add_manifest_ids(Number(id));
    }
    return absl::OkStatus();
  }));
  for (const ManifestId id : pass.manifests) {
    const absl::StatusOr<std::unique_ptr<ReadableFile>> file = blobs_.Open(ManifestName(id));
    if (file.ok()) pass.result.freed_bytes += (*file)->size_bytes();
  }
  return absl::OkStatus();
}

absl::Status Collector::CondemnOrphans(Pass& pass) {
  // What would hold a lease on the blob, if the catalog has no record of it. Others' files are
  // left.
  const auto holder = [&](const std::string& name) -> absl::StatusOr<std::optional<Leased>> {
    ASSIGN_OR_RETURN(const bool condemned, catalog_.IsCondemned(name));
    if (condemned) return std::nullopt;
    if (const std::optional<PackId> pack = ParsePackName(name)) {
      ASSIGN_OR_RETURN(const auto record, catalog_.FindPack(*pack));
      if (!record) return StemOf(pack->save);
    } else if (const std::optional<ManifestId> manifest = ParseManifestName(name)) {
      ASSIGN_OR_RETURN(const auto row, catalog_.FindManifest(*manifest));
      if (!row) return *manifest;
    }
    return std::nullopt;
  };
  std::vector<FileInfo> suspects;
  for (const std::string_view folder : {kPackFolder, kManifestFolder}) {
    ASSIGN_OR_RETURN(std::vector<FileInfo> blobs, blobs_.List(folder));
    for (FileInfo& blob : blobs) {
      ASSIGN_OR_RETURN(const std::optional<Leased> leased, holder(blob.name));
      if (leased) suspects.push_back(std::move(blob));
    }
  }
  return AppendClaiming([&](v1::LogRecord& record) {
    for (const FileInfo& blob : suspects) {
      // Its commit may have come since.
      ASSIGN_OR_RETURN(const std::optional<Leased> leased, holder(blob.name));
      if (!leased || !leases_.Claim(*leased)) continue;
      if (!pass.dry_run) record.mutable_condemn()->add_orphans(blob.name);
      pass.result.freed_bytes += blob.size_bytes;
      if (std::holds_alternative<SaveStem>(*leased)) ++pass.result.deleted_packs;
    }
    return absl::OkStatus();
  });
}

absl::Status Collector::FindFragments(Reach reach, Pass& pass) {
  std::set<std::string> runs;
  if (!pass.dry_run) runs = checkpoints_.TakeSavedRuns();
  if (reach == Reach::kEverything) {
    RETURN_IF_ERROR(catalog_.ForEachRun("", [&](std::string_view run, uint64_t) {
      runs.emplace(run);
      return true;
    }));
  }
  for (const std::string& run : runs) RETURN_IF_ERROR(FindFragmentsOf(run, pass));
  pass.packs.insert(pass.fragments.begin(), pass.fragments.end());
  return absl::OkStatus();
}

// Only the latest is looked at: the others were once the latest, and share most of its packs.
absl::Status Collector::FindFragmentsOf(std::string_view run, Pass& pass) {
  ASSIGN_OR_RETURN(const std::optional<v1::Checkpoint> latest, catalog_.Latest(run));
  if (!latest) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto manifest, catalog_.FindManifest(ManifestId{latest->manifest_id()}));
  if (!manifest) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::set<PackId> homes, catalog_.HomesOf(*manifest));
  std::vector<PackSize> used;
  for (const PackId id : homes) {
    ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> pack, catalog_.FindPack(id));
    if (pack) used.push_back({id, static_cast<int64_t>(pack->size_bytes()), pack->pieces()});
  }
  for (const PackId id : ChooseFragments(used, blobs_.pack_bytes())) pass.fragments.insert(id);
  return absl::OkStatus();
}

absl::Status Collector::CondemnEmptyPacks(Pass& pass) {
  std::vector<v1::PackRecord> empty;
  for (const PackId id : pass.packs) {
    ASSIGN_OR_RETURN(std::optional<v1::PackRecord> pack, catalog_.FindPack(id));
    if (!pack) continue;
    ASSIGN_OR_RETURN(PieceSets live, catalog_.LivePieces(*pack, pass.manifests));
    if (live.empty()) {
      empty.push_back(*std::move(pack));
    } else {
      RETURN_IF_ERROR(NoteIfSparse(*std::move(pack), std::move(live), pass));
    }
  }
  return ledger_.Append(Reserve::kMayUse, [&](v1::LogRecord& record) {
    for (const v1::PackRecord& pack : empty) {
      ASSIGN_OR_RETURN(const PieceSets live, catalog_.LivePieces(pack, pass.manifests));
      if (!live.empty()) continue;
      if (!pass.dry_run) record.mutable_condemn()->add_pack_ids(pack.pack_id());
      pass.result.freed_bytes += static_cast<int64_t>(pack.size_bytes());
      ++pass.result.deleted_packs;
    }
    return absl::OkStatus();
  });
}

absl::Status Collector::NoteIfSparse(v1::PackRecord pack, PieceSets live, Pass& pass) {
  SparsePack sparse{.record = std::move(pack), .live = std::move(live)};
  for (const auto& [origin, slots] : sparse.live) {
    sparse.live_pieces += slots.size();
    // What is left of a damaged piece may still be of use to someone, so it stays where it is.
    ASSIGN_OR_RETURN(const SlotSet damaged, catalog_.DamagedSlots(origin));
    if (damaged.Overlaps(slots)) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const PackId id, PackId::Decode(sparse.record.pack_id()));
  const bool is_fragment = pass.fragments.contains(id);
  if (sparse.live_pieces == sparse.record.pieces() && !is_fragment) return absl::OkStatus();
  const absl::StatusOr<std::shared_ptr<const PackIndex>> index =
      contents_.packs().Get(sparse.record.project(), sparse.live.begin()->first);
  if (absl::IsDataLoss(index.status())) return absl::OkStatus();  // For the scrub to record.
  ASSIGN_OR_RETURN(sparse.index, index);

  int64_t all_bytes = 0;
  int64_t found = 0;
  for (const PackedPiece& piece : sparse.index->pieces()) {
    all_bytes += piece.form.length_bytes;
    const auto slots = sparse.live.find(piece.id.origin);
    if (slots == sparse.live.end() || !slots->second.Has(piece.id.slot)) continue;
    sparse.live_bytes += piece.form.length_bytes;
    ++found;
  }
  // Damage that is no longer live is counted until its pack goes.
  ASSIGN_OR_RETURN(const bool has_damage, HasDamage(catalog_, sparse.record));
  sparse.is_due_alone = has_damage || static_cast<double>(sparse.live_bytes) <
                                          kSparseBelow * static_cast<double>(all_bytes);
  if (found == sparse.live_pieces && (sparse.is_due_alone || is_fragment)) {
    pass.sparse.push_back(std::move(sparse));
  }
  return absl::OkStatus();
}

absl::Status Collector::CompactSparsePacks(Pass& pass, const Pace& pace) {
  std::ranges::sort(pass.sparse, {}, [](const SparsePack& pack) {
    return std::pair<std::string_view, int64_t>(pack.record.project(), pack.live_bytes);
  });
  for (std::span<const SparsePack> left = pass.sparse; !left.empty();) {
    ASSIGN_OR_RETURN(const Space space, blobs_.GetSpace());
    const int64_t room_bytes = space.free_bytes / 2;
    int64_t live_bytes = 0;
    int64_t live_pieces = 0;
    int64_t size_bytes = 0;
    size_t count = 0;
    for (const SparsePack& pack : left) {
      if (count > 0 && (pack.record.project() != left.front().record.project() ||
                        live_bytes + pack.live_bytes > std::min(blobs_.pack_bytes(), room_bytes) ||
                        live_pieces + pack.live_pieces > kMaxPackPieces)) {
        break;
      }
      live_bytes += pack.live_bytes;
      live_pieces += pack.live_pieces;
      size_bytes += static_cast<int64_t>(pack.record.size_bytes());
      ++count;
    }
    const std::span<const SparsePack> merged =
        std::exchange(left, left.subspan(count)).first(count);
    if (live_bytes > room_bytes || (count == 1 && !merged.front().is_due_alone)) continue;

    const absl::StatusOr<int64_t> new_bytes =
        pass.dry_run ? live_bytes : Compact(merged, blobs_, catalog_, ledger_, inspector_, pace);
    if (absl::IsDataLoss(new_bytes.status())) continue;
    RETURN_IF_ERROR(new_bytes.status());
    if (!pass.dry_run) RETURN_IF_ERROR(DeleteCondemned(pace));
    pass.result.freed_bytes += std::max<int64_t>(0, size_bytes - *new_bytes);
    pass.result.moved_bytes += live_bytes;
    pass.result.deleted_packs += std::ssize(merged);
    if (clock_.Steady() >= pass.turn_end) {
      for (const SparsePack& pack : left) postponed_.insert(pack.index->id());
      break;
    }
  }
  return absl::OkStatus();
}

absl::Status Collector::DeleteCondemned(const Pace& pace) {
  ASSIGN_OR_RETURN(const std::vector<std::string> condemned, catalog_.CondemnedBlobs());
  for (std::span<const std::string> left = condemned; !left.empty();) {
    const std::span<const std::string> some = left.first(std::min(left.size(), kDeletionsAtOnce));
    RETURN_IF_ERROR(RunOverlapped(some.size(), [&](size_t i) { return blobs_.Delete(some[i]); }));
    RETURN_IF_ERROR(ledger_.ForgetCondemned(some));
    RETURN_IF_ERROR(pace(0));
    left = left.subspan(some.size());
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::server
