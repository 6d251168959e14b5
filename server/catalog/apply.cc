#include "server/catalog/apply.h"

#include <algorithm>

#include "common/status.h"
#include "server/catalog/catalog.h"
#include "server/catalog/keys.h"
#include "server/storage/blob_names.h"
#include "server/storage/record.h"

namespace shardkeep::server {
namespace {

using google::protobuf::MessageLite;

std::string OrderKey(const v1::Checkpoint& checkpoint) {
  return keys::OrderOf(RunOf(checkpoint.name())) + BigEndian(checkpoint.version());
}

std::string TagKey(const v1::Checkpoint& checkpoint, std::string_view tag) {
  return fmt::format("{}{}/{}", keys::kTag, RunOf(checkpoint.name()), tag);
}

// Reads see the changes made so far. The first failure is kept for the end, so that the rules below
// read as rules.
class Applier {
 public:
  explicit Applier(const Rows& rows) : rows_(rows) { Read(std::string(keys::kApplied), &totals_); }

  absl::StatusOr<RowChanges> Apply(const v1::LogRecord& record) && {
    switch (record.change_case()) {
      case v1::LogRecord::kNewEpoch:
        changes_[keys::Of(keys::kEpoch, record.number())] = "";
        break;
      case v1::LogRecord::kCommit:
        Commit(record.commit());
        break;
      case v1::LogRecord::kDeletion:
        for (const std::string& name : record.deletion().names()) Unpublish(name);
        break;
      case v1::LogRecord::kCopy:
        Publish(record.copy());
        break;
      case v1::LogRecord::kPin:
        Pin(record.pin());
        break;
      case v1::LogRecord::kLabels:
        Label(record.labels());
        break;
      case v1::LogRecord::kTag:
        Tag(record.tag());
        break;
      case v1::LogRecord::kRetention:
        Put(keys::Of(keys::kRetention, record.retention().run()), record.retention().retention());
        break;
      case v1::LogRecord::kCondemn:
        Condemn(record.condemn());
        break;
      case v1::LogRecord::kCompaction:
        Compact(record.compaction());
        break;
      case v1::LogRecord::kDamage:
        for (const v1::PieceSet& set : record.damage().pieces()) {
          SetDamage(set.origin_pack_id(), set.slots());
        }
        break;
      case v1::LogRecord::CHANGE_NOT_SET:
        return Error(absl::StatusCode::kUnimplemented,
                     "log record {} was written by a newer Shardkeep; upgrade", record.number());
    }
    if (record.has_request()) Remember(record);
    CountFormat2Rows();
    totals_.set_number(record.number());
    totals_.set_nonce(record.nonce());
    Put(std::string(keys::kApplied), totals_);
    RETURN_IF_ERROR(status_);
    return std::move(changes_);
  }

 private:
  void Commit(const v1::CommitRecord& commit) {
    const ManifestId id{commit.checkpoint().manifest_id()};
    v1::ManifestRow manifest;
    manifest.mutable_project()->assign(ProjectOf(commit.checkpoint().name()));
    for (const v1::PieceSet& use : commit.uses()) {
      manifest.add_origin_pack_ids(use.origin_pack_id());
      changes_[UseKey(use.origin_pack_id(), id)] = use.slots();
    }
    Put(keys::Of(keys::kManifest, id), manifest);
    for (const v1::PackRecord& pack : commit.new_packs()) AddPack(pack);
    Publish(commit.checkpoint());
  }

  void Publish(const v1::Checkpoint& checkpoint) {
    Unpublish(checkpoint.name());
    PutCheckpoint(checkpoint);
    Count(checkpoint, +1);
  }

  void Unpublish(const std::string& name) {
    v1::Checkpoint checkpoint;
    if (!Read(keys::Of(keys::kName, name), &checkpoint)) return;
    Erase(keys::Of(keys::kName, name));
    Erase(OrderKey(checkpoint));
    for (const std::string& tag : checkpoint.tags()) Erase(TagKey(checkpoint, tag));
    Count(checkpoint, -1);
  }

  void Pin(const v1::PinRecord& pin) {
    v1::Checkpoint checkpoint;
    if (!Read(keys::Of(keys::kName, pin.name()), &checkpoint)) return;
    checkpoint.set_pinned(pin.pinned());
    PutCheckpoint(checkpoint);
  }

  void Label(const v1::LabelRecord& edit) {
    v1::Checkpoint checkpoint;
    if (!Read(keys::Of(keys::kName, edit.name()), &checkpoint)) return;
    *checkpoint.mutable_labels() = edit.labels();
    PutCheckpoint(checkpoint);
  }

  void Tag(const v1::TagRecord& move) {
    const std::string tag(LeafOf(move.tag()));
    v1::Checkpoint checkpoint;
    auto& tags = *checkpoint.mutable_tags();
    if (Read(keys::Of(keys::kTag, move.tag()), &checkpoint)) {
      tags.erase(std::remove(tags.begin(), tags.end(), tag), tags.end());
      PutCheckpoint(checkpoint);
      Erase(keys::Of(keys::kTag, move.tag()));
    }
    if (!Read(keys::Of(keys::kName, move.name()), &checkpoint)) return;
    checkpoint.add_tags(tag);
    std::sort(tags.begin(), tags.end());
    PutCheckpoint(checkpoint);
  }

  // Each of its names has the whole row, so that one read resolves any of them.
  void PutCheckpoint(const v1::Checkpoint& checkpoint) {
    Put(keys::Of(keys::kName, checkpoint.name()), checkpoint);
    Put(OrderKey(checkpoint), checkpoint);
    for (const std::string& tag : checkpoint.tags()) Put(TagKey(checkpoint, tag), checkpoint);
    last_put_ = checkpoint;
  }

  // Adds a checkpoint to everything that counts checkpoints, or takes it away.
  void Count(const v1::Checkpoint& checkpoint, int64_t sign) {
    totals_.set_checkpoints(totals_.checkpoints() + sign);
    totals_.set_logical_bytes(totals_.logical_bytes() + sign * checkpoint.logical_bytes());
    totals_.set_stored_bytes(totals_.stored_bytes() + sign * checkpoint.stored_bytes());

    const std::string run_key = keys::Of(keys::kRun, RunOf(checkpoint.name()));
    v1::RunRow run;
    Read(run_key, &run);
    run.set_checkpoints(run.checkpoints() + sign);
    run.checkpoints() == 0 ? Erase(run_key) : Put(run_key, run);

    const ManifestId id{checkpoint.manifest_id()};
    v1::ManifestRow manifest;
    if (!Read(keys::Of(keys::kManifest, id), &manifest)) return;
    manifest.set_references(manifest.references() + sign);
    Put(keys::Of(keys::kManifest, id), manifest);
    if (manifest.references() == 0) {
      changes_[keys::Of(keys::kUnnamed, id)] = "";
    } else if (Read(keys::Of(keys::kUnnamed, id))) {
      Erase(keys::Of(keys::kUnnamed, id));
    }
  }

  void Condemn(const v1::CondemnRecord& condemn) {
    for (const uint64_t number : condemn.manifest_ids()) {
      const ManifestId id{number};
      v1::ManifestRow manifest;
      Read(keys::Of(keys::kManifest, id), &manifest);
      for (const std::string& origin : manifest.origin_pack_ids()) Erase(UseKey(origin, id));
      Erase(keys::Of(keys::kManifest, id));
      Erase(keys::Of(keys::kUnnamed, id));
      CondemnBlob(ManifestName(id));
    }
    for (const std::string& pack : condemn.pack_ids()) RemovePack(pack);
    for (const std::string& orphan : condemn.orphans()) CondemnBlob(orphan);
  }

  void Compact(const v1::CompactionRecord& compaction) {
    for (const std::string& pack : compaction.replaced_pack_ids()) RemovePack(pack);
    AddPack(compaction.pack());
  }

  void AddPack(const v1::PackRecord& pack) {
    Put(keys::Of(keys::kPack, pack.pack_id()), pack);
    totals_.set_pack_bytes(totals_.pack_bytes() + pack.size_bytes());
    for (const std::string& origin : pack.origin_pack_ids()) {
      changes_[keys::Of(keys::kHome, origin)] = pack.pack_id();
    }
  }

  // Compaction checks every piece that it moves, so no known damage outlives its pack.
  void RemovePack(const std::string& encoded_id) {
    v1::PackRecord pack;
    const absl::StatusOr<PackId> id = PackId::Decode(encoded_id);
    if (!id.ok() || !Read(keys::Of(keys::kPack, *id), &pack)) return;
    Erase(keys::Of(keys::kPack, *id));
    totals_.set_pack_bytes(totals_.pack_bytes() - pack.size_bytes());
    SetDamage(encoded_id, "");
    for (const std::string& origin : pack.origin_pack_ids()) {
      Erase(keys::Of(keys::kHome, origin));
      SetDamage(origin, "");
    }
    CondemnBlob(PackName(pack.project(), *id));
  }

  void CondemnBlob(std::string_view name) { changes_[keys::Of(keys::kCondemned, name)] = ""; }

  void SetDamage(std::string_view origin, const std::string& slots) {
    const std::string key = keys::Of(keys::kDamage, origin);
    const SlotSet before(Read(key).value_or(""));
    if (before.bits() == slots) return;
    totals_.set_damaged_pieces(totals_.damaged_pieces() + SlotSet(slots).size() - before.size());
    changes_[key] = slots.empty() ? std::nullopt : std::optional(slots);
  }

  void Remember(const v1::LogRecord& record) {
    v1::OutcomeRow outcome;
    *outcome.mutable_request_ids() = record.request().request_ids();
    outcome.set_time_us(record.time_us());
    *outcome.mutable_checkpoint() = last_put_;
    *outcome.mutable_differing_keys() = record.commit().differing_keys();
    Put(keys::Of(keys::kOutcome, record.request().id()), outcome);
  }

  void CountFormat2Rows() {
    for (const auto& [key, row] : changes_) {
      if (!key.starts_with(keys::kTag) && !key.starts_with(keys::kRetention)) continue;
      const auto count =
          [&, is_tag = key.starts_with(keys::kTag)](const std::optional<std::string>& value) {
            v1::Retention policy;
            if (value && !is_tag) status_.Update(ParseRow(*value, &policy));
            return value && (is_tag || policy.keep_unscored()) ? 1 : 0;
          };
      totals_.set_format_2_rows(totals_.format_2_rows() + count(row) - count(ReadUnchanged(key)));
    }
  }

  static std::string UseKey(std::string_view origin, ManifestId id) {
    return keys::Of(keys::kUse, origin) + BigEndian(Number(id));
  }

  std::optional<std::string> Read(const std::string& key) {
    if (const auto changed = changes_.find(key); changed != changes_.end()) return changed->second;
    return ReadUnchanged(key);
  }
  std::optional<std::string> ReadUnchanged(const std::string& key) {
    absl::StatusOr<std::optional<std::string>> stored = rows_.Get(key);
    status_.Update(stored.status());
    return std::move(stored).value_or(std::nullopt);
  }
  bool Read(const std::string& key, MessageLite* row) {
    const std::optional<std::string> value = Read(key);
    if (value) status_.Update(ParseRow(*value, row));
    return value.has_value();
  }
  void Put(const std::string& key, const MessageLite& row) {
    changes_[key] = row.SerializeAsString();
  }
  void Erase(const std::string& key) { changes_[key] = std::nullopt; }

  const Rows& rows_;
  RowChanges changes_;
  absl::Status status_;
  v1::AppliedRow totals_;
  v1::Checkpoint last_put_;
};

}  // namespace

absl::StatusOr<RowChanges> ChangesFor(const Rows& rows, const v1::LogRecord& record) {
  return Applier(rows).Apply(record);
}

absl::StatusOr<uint64_t> FormatVersionFor(const v1::LogRecord& record, const RowChanges& changes) {
  v1::AppliedRow applied;
  RETURN_IF_ERROR(ParseRow(changes.at(std::string(keys::kApplied)).value_or(""), &applied));
  const bool is_first = !record.has_labels() && !record.has_tag() && applied.format_2_rows() == 0;
  return is_first ? kFirstFormatVersion : kFormatVersion;
}

}  // namespace shardkeep::server
