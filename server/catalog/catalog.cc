#include "server/catalog/catalog.h"

#include <algorithm>

#include "common/status.h"
#include "server/catalog/keys.h"

namespace shardkeep::server {
namespace {

template <typename Row>
Catalog::Maybe<Row> Parsed(const absl::StatusOr<std::optional<std::string>>& value) {
  if (!value.ok()) return value.status();
  if (!value->has_value()) return std::nullopt;
  Row row;
  RETURN_IF_ERROR(ParseRow(**value, &row));
  return row;
}

template <typename Row>
absl::Status ScanParsed(const Rows& rows, std::string_view prefix, std::string_view start,
                        absl::FunctionRef<bool(std::string_view, const Row&)> visit) {
  absl::Status parsed;
  Row row;
  RETURN_IF_ERROR(rows.Scan(prefix, start, [&](std::string_view rest, std::string_view value) {
    parsed = ParseRow(value, &row);
    return parsed.ok() && visit(rest, row);
  }));
  return parsed;
}

absl::StatusOr<std::vector<std::string>> KeysUnder(const Rows& rows, std::string_view prefix) {
  std::vector<std::string> found;
  RETURN_IF_ERROR(rows.Scan(prefix, "", [&](std::string_view rest, std::string_view) {
    found.emplace_back(rest);
    return true;
  }));
  return found;
}

}  // namespace

absl::Status ParseRow(std::string_view value, google::protobuf::MessageLite* row) {
  if (row->ParseFromArray(value.data(), static_cast<int>(value.size()))) return absl::OkStatus();
  return Damaged("a catalog row is malformed; stop the server and run 'shardkeep-server rebuild'");
}

absl::StatusOr<std::vector<PackId>> OriginsOf(const v1::PackRecord& pack) {
  std::vector<PackId> origins;
  for (const std::string& encoded : pack.origin_pack_ids()) {
    ASSIGN_OR_RETURN(origins.emplace_back(), PackId::Decode(encoded));
  }
  if (origins.empty()) {
    ASSIGN_OR_RETURN(origins.emplace_back(), PackId::Decode(pack.pack_id()));
  }
  return origins;
}

absl::StatusOr<v1::AppliedRow> Catalog::Applied() const {
  ASSIGN_OR_RETURN(const auto row, Parsed<v1::AppliedRow>(rows_.Get(keys::kApplied)));
  return row.value_or(v1::AppliedRow());
}

Catalog::Maybe<v1::Checkpoint> Catalog::Find(const CheckpointName& name) const {
  if (name.is_latest()) return Latest(name.run());
  Maybe<v1::Checkpoint> own = Parsed<v1::Checkpoint>(rows_.Get(keys::Of(keys::kName, name.full())));
  if (!own.ok() || own->has_value()) return own;
  return Parsed<v1::Checkpoint>(rows_.Get(keys::Of(keys::kTag, name.full())));
}

absl::StatusOr<v1::Checkpoint> Catalog::Get(const CheckpointName& name) const {
  ASSIGN_OR_RETURN(std::optional<v1::Checkpoint> found, Find(name));
  if (found) return *std::move(found);
  ASSIGN_OR_RETURN(const std::optional<v1::Checkpoint> latest, Latest(name.run()));
  if (!latest) return NotFound("{}: run {} has no checkpoints", name.full(), name.run());
  return NotFound("there is no checkpoint {}; the run's latest is {}", name.full(), latest->name());
}

Catalog::Maybe<v1::Checkpoint> Catalog::Latest(std::string_view run) const {
  return Parsed<v1::Checkpoint>(rows_.Last(keys::OrderOf(run)));
}

absl::Status Catalog::ForEachInRun(std::string_view run, uint64_t first_version,
                                   Visit<v1::Checkpoint> visit) const {
  return ScanParsed<v1::Checkpoint>(rows_, keys::OrderOf(run), BigEndian(first_version),
                                    [&](std::string_view, const auto& row) { return visit(row); });
}

absl::Status Catalog::ForEachCheckpoint(std::string_view prefix,
                                        Visit<v1::Checkpoint> visit) const {
  return ScanParsed<v1::Checkpoint>(rows_, keys::Of(keys::kName, prefix), "",
                                    [&](std::string_view, const auto& row) { return visit(row); });
}

absl::Status Catalog::ForEachRun(std::string_view first,
                                 absl::FunctionRef<bool(std::string_view, uint64_t)> visit) const {
  return ScanParsed<v1::RunRow>(
      rows_, keys::kRun, first,
      [&](std::string_view run, const auto& row) { return visit(run, row.checkpoints()); });
}

absl::StatusOr<v1::Retention> Catalog::RetentionOf(std::string_view run) const {
  ASSIGN_OR_RETURN(const auto row,
                   Parsed<v1::Retention>(rows_.Get(keys::Of(keys::kRetention, run))));
  return row.value_or(v1::Retention());
}

Catalog::Maybe<v1::OutcomeRow> Catalog::Outcome(uint64_t request_key) const {
  return Parsed<v1::OutcomeRow>(rows_.Get(keys::Of(keys::kOutcome, request_key)));
}

Catalog::Maybe<v1::ManifestRow> Catalog::FindManifest(ManifestId id) const {
  return Parsed<v1::ManifestRow>(rows_.Get(keys::Of(keys::kManifest, id)));
}

absl::StatusOr<std::vector<ManifestId>> Catalog::UnnamedManifests() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> found, KeysUnder(rows_, keys::kUnnamed));
  std::vector<ManifestId> ids;
  ids.reserve(found.size());
  for (const std::string& id : found) ids.push_back(ManifestId{FromBigEndian(id)});
  return ids;
}

Catalog::Maybe<v1::PackRecord> Catalog::FindPack(PackId id) const {
  return Parsed<v1::PackRecord>(rows_.Get(keys::Of(keys::kPack, id)));
}

absl::StatusOr<std::vector<PackId>> Catalog::AllPacks() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> found, KeysUnder(rows_, keys::kPack));
  std::vector<PackId> ids;
  for (const std::string& id : found) {
    ASSIGN_OR_RETURN(ids.emplace_back(), PackId::Decode(id));
  }
  return ids;
}

absl::StatusOr<PackId> Catalog::HomeOf(PackId origin) const {
  ASSIGN_OR_RETURN(const std::optional<std::string> home, rows_.Get(keys::Of(keys::kHome, origin)));
  return home ? PackId::Decode(*home) : origin;
}

absl::StatusOr<std::set<PackId>> Catalog::HomesOf(const v1::ManifestRow& manifest) const {
  std::set<PackId> homes;
  for (const std::string& encoded : manifest.origin_pack_ids()) {
    ASSIGN_OR_RETURN(const PackId origin, PackId::Decode(encoded));
    ASSIGN_OR_RETURN(const PackId home, HomeOf(origin));
    homes.insert(home);
  }
  return homes;
}

absl::StatusOr<PieceSets> Catalog::LivePieces(const v1::PackRecord& pack,
                                              std::span<const ManifestId> ignored) const {
  ASSIGN_OR_RETURN(const std::vector<PackId> origins, OriginsOf(pack));
  PieceSets live;
  for (const PackId origin : origins) {
    RETURN_IF_ERROR(rows_.Scan(
        keys::Of(keys::kUse, origin), "", [&](std::string_view id, std::string_view bits) {
          if (!std::ranges::binary_search(ignored, ManifestId{FromBigEndian(id)})) {
            live[origin].AddAll(SlotSet(std::string(bits)));
          }
          return true;
        }));
  }
  return live;
}

absl::StatusOr<SlotSet> Catalog::DamagedSlots(PackId origin) const {
  ASSIGN_OR_RETURN(const auto bits, rows_.Get(keys::Of(keys::kDamage, origin)));
  return SlotSet(bits.value_or(""));
}

absl::StatusOr<std::vector<ManifestId>> Catalog::UsersOf(PackId origin,
                                                         const SlotSet& slots) const {
  std::vector<ManifestId> users;
  RETURN_IF_ERROR(
      rows_.Scan(keys::Of(keys::kUse, origin), "", [&](std::string_view id, std::string_view bits) {
        if (slots.Overlaps(SlotSet(std::string(bits))))
          users.push_back(ManifestId{FromBigEndian(id)});
        return true;
      }));
  return users;
}

absl::StatusOr<bool> Catalog::IsCondemned(std::string_view blob) const {
  ASSIGN_OR_RETURN(const auto row, rows_.Get(keys::Of(keys::kCondemned, blob)));
  return row.has_value();
}

absl::StatusOr<std::vector<std::string>> Catalog::CondemnedBlobs() const {
  return KeysUnder(rows_, keys::kCondemned);
}

}  // namespace shardkeep::server
