// Every question that the server asks about what it holds.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/names.h"
#include "server/base/slot_set.h"
#include "server/catalog/rows.h"
#include "shardkeep/v1/storage.pb.h"

namespace shardkeep::server {

absl::Status ParseRow(std::string_view value, google::protobuf::MessageLite* row);

// Thread-safe. Each answer is true of one moment. Inside Ledger::Append nothing changes.
class Catalog {
 public:
  template <typename Row>
  using Maybe = absl::StatusOr<std::optional<Row>>;
  template <typename Row>
  using Visit = absl::FunctionRef<bool(const Row&)>;  // Returns false to stop.

  explicit Catalog(const Rows& rows) : rows_(rows) {}

  absl::StatusOr<v1::AppliedRow> Applied() const;

  // These accept RUN/TAG and RUN/latest. Get is NOT_FOUND where Find has nothing.
  Maybe<v1::Checkpoint> Find(const CheckpointName& name) const;
  absl::StatusOr<v1::Checkpoint> Get(const CheckpointName& name) const;
  Maybe<v1::Checkpoint> Latest(std::string_view run) const;

  // In commit order.
  absl::Status ForEachInRun(std::string_view run, uint64_t first_version,
                            Visit<v1::Checkpoint> visit) const;
  // By name.
  absl::Status ForEachCheckpoint(std::string_view prefix, Visit<v1::Checkpoint> visit) const;
  absl::Status ForEachRun(
      std::string_view first,
      absl::FunctionRef<bool(std::string_view run, uint64_t checkpoints)> visit) const;

  absl::StatusOr<v1::Retention> RetentionOf(std::string_view run) const;
  Maybe<v1::OutcomeRow> Outcome(uint64_t request_key) const;

  // Nothing once it is condemned.
  Maybe<v1::ManifestRow> FindManifest(ManifestId id) const;
  // In ascending order.
  absl::StatusOr<std::vector<ManifestId>> UnnamedManifests() const;

  Maybe<v1::PackRecord> FindPack(PackId id) const;
  absl::StatusOr<std::vector<PackId>> AllPacks() const;
  // The pack that now holds whatever is left of an origin's pieces.
  absl::StatusOr<PackId> HomeOf(PackId origin) const;
  // The packs that hold a manifest's pieces.
  absl::StatusOr<std::set<PackId>> HomesOf(const v1::ManifestRow& manifest) const;
  // The pieces in a pack that any manifest uses. `ignored` is in ascending order.
  absl::StatusOr<PieceSets> LivePieces(const v1::PackRecord& pack,
                                       std::span<const ManifestId> ignored = {}) const;
  absl::StatusOr<SlotSet> DamagedSlots(PackId origin) const;
  // The manifests that use any of these pieces.
  absl::StatusOr<std::vector<ManifestId>> UsersOf(PackId origin, const SlotSet& slots) const;

  absl::StatusOr<bool> IsCondemned(std::string_view blob) const;
  absl::StatusOr<std::vector<std::string>> CondemnedBlobs() const;

 private:
  const Rows& rows_;
};

// The origins whose pieces a pack holds.
absl::StatusOr<std::vector<PackId>> OriginsOf(const v1::PackRecord& pack);

}  // namespace shardkeep::server
