#include "server/store/verify.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/status.h"
#include "server/base/logging.h"

namespace shardkeep::server {
namespace {

constexpr int kMaxKeysNamed = 100;

// Null if it has been collected. Otherwise the caller's lease keeps it.
absl::StatusOr<std::shared_ptr<const Manifest>> ReadIfLive(Store& store, ManifestId id) {
  ASSIGN_OR_RETURN(const std::optional<v1::ManifestRow> row, store.catalog.FindManifest(id));
  if (!row) return nullptr;
  return store.contents.ReadManifest(row->project(), id);
}

// The damaged ones among `unread`, which are leased.
absl::StatusOr<PieceSets> InspectPieces(Store& store, PieceSets unread, const Pace& pace) {
  PieceSets damaged;
  std::set<PackId> tried;
  while (!unread.empty()) {
    std::map<PackId, PieceSets> by_home;
    for (auto& [origin, slots] : std::exchange(unread, {})) {
      ASSIGN_OR_RETURN(const PackId home, store.catalog.HomeOf(origin));
      by_home[home][origin] = std::move(slots);
    }
    for (auto& [home, pieces] : by_home) {
      ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> pack, store.catalog.FindPack(home));
      std::optional<Findings> found;
      if (pack) {
        ASSIGN_OR_RETURN(found, store.inspector.Inspect(*pack, pieces, pace));
      }
      // A pack that is no longer there has been compacted, unless the pieces still point to it.
      if (found) {
        damaged.merge(found->damaged);
      } else {
        (tried.insert(home).second ? unread : damaged).merge(pieces);
      }
    }
  }
  return damaged;
}

v1::Damage DescribeDamage(const Manifest& manifest, const PieceSets& damaged) {
  const Layout& layout = manifest.layout();
  std::set<const LayoutEntry*> hit;
  for (uint32_t part = 0; part < manifest.part_count(); ++part) {
    for (const Piece& piece : manifest.PiecesOf(part)) {
      const auto slots = damaged.find(piece.id.origin);
      if (slots == damaged.end() || !slots->second.Has(piece.id.slot)) continue;
      hit.insert(&layout.entries()[layout.shard(manifest.ShardOf(part)).entry]);
    }
  }
  v1::Damage damage;
  std::set<std::string_view> keys;
  for (uint32_t id = 0; id < layout.entries().size(); ++id) {
    const std::string& key = layout.entries()[id].entry.key;
    if (!hit.contains(&layout.Stored(id)) || !keys.insert(key).second) continue;
    if (damage.keys_size() < kMaxKeysNamed) damage.add_keys(key);
  }
  damage.set_key_count(keys.size());
  damage.set_problem(keys.empty() ? "one of the two copies of its layout is damaged; it still loads"
                                  : "pieces are gone or fail their checksum");
  return damage;
}

using DamageByManifest = std::map<ManifestId, v1::Damage>;

// Gives null, and notes why, if the manifest itself is damaged.
absl::StatusOr<std::shared_ptr<const Manifest>> ReadOrNote(Store& store, ManifestId id,
                                                           DamageByManifest& found) {
  absl::StatusOr<std::shared_ptr<const Manifest>> manifest = ReadIfLive(store, id);
  const bool damaged = absl::IsDataLoss(manifest.status());
  if (damaged || manifest.ok()) store.inspector.NoteManifest(id, damaged);
  if (!damaged) return manifest;
  found[id].set_problem(std::string(Message(manifest.status())));
  return nullptr;
}

absl::Status NoteUsers(Store& store, const PieceSets& damaged, DamageByManifest& found) {
  for (const auto& [origin, slots] : damaged) {
    ASSIGN_OR_RETURN(const std::vector<ManifestId> users, store.catalog.UsersOf(origin, slots));
    for (const ManifestId id : users) {
      if (found.contains(id)) continue;
      const Lease lease(store.leases, id);
      ASSIGN_OR_RETURN(const auto manifest, ReadOrNote(store, id, found));
      if (manifest) found[id] = DescribeDamage(*manifest, damaged);
    }
  }
  return absl::OkStatus();
}

absl::Status ScrubManifests(Store& store, const Pace& pace) {
  std::map<ManifestId, std::string> names;
  RETURN_IF_ERROR(store.catalog.ForEachCheckpoint("", [&](const v1::Checkpoint& checkpoint) {
    names.try_emplace(ManifestId{checkpoint.manifest_id()}, checkpoint.name());
    return true;
  }));
  DamageByManifest found;
  for (const auto& [id, name] : names) {
    const Lease lease(store.leases, id);
    ASSIGN_OR_RETURN(const auto manifest, ReadOrNote(store, id, found));
    RETURN_IF_ERROR(pace(manifest ? manifest->MemoryBytes() : 0));
  }
  for (const auto& [id, damage] : found) {
    Log(Level::kError, "manifest damaged",
        {{"checkpoint", names[id]}, {"error", damage.problem()}});
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<v1::Damage>> FindDamage(Store& store,
                                                   std::span<const v1::Checkpoint> scope,
                                                   const Pace& pace) {
  std::map<ManifestId, Lease> leases;
  DamageByManifest found;
  PieceSets used;
  for (const v1::Checkpoint& checkpoint : scope) {
    const ManifestId id{checkpoint.manifest_id()};
    if (!leases.try_emplace(id, store.leases, id).second) continue;
    ASSIGN_OR_RETURN(const auto manifest, ReadOrNote(store, id, found));
    RETURN_IF_ERROR(pace(0));
    if (!manifest) continue;
    for (const auto& [origin, slots] : manifest->Uses()) used[origin].AddAll(slots);
  }
  ASSIGN_OR_RETURN(const PieceSets damaged, InspectPieces(store, std::move(used), pace));
  RETURN_IF_ERROR(NoteUsers(store, damaged, found));

  std::vector<v1::Damage> named;
  if (found.empty()) return named;
  RETURN_IF_ERROR(store.catalog.ForEachCheckpoint("", [&](const v1::Checkpoint& checkpoint) {
    const auto damage = found.find(ManifestId{checkpoint.manifest_id()});
    if (damage != found.end()) named.emplace_back(damage->second).set_name(checkpoint.name());
    return true;
  }));
  return named;
}

absl::Status Scrub(Store& store, const Pace& pace) {
  RETURN_IF_ERROR(store.ledger.Audit());
  RETURN_IF_ERROR(ScrubManifests(store, pace));
  ASSIGN_OR_RETURN(std::vector<PackId> packs, store.catalog.AllPacks());
  if (packs.empty()) return absl::OkStatus();
  // Starting anywhere lets a server that is often restarted reach every pack.
  std::ranges::rotate(packs, packs.begin() + static_cast<ptrdiff_t>(RandomId() % packs.size()));
  for (const PackId pack : packs) RETURN_IF_ERROR(store.inspector.InspectLive(pack, pace));
  return absl::OkStatus();
}

}  // namespace shardkeep::server
