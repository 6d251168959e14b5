#include "server/save/assignment.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/threads.h"
#include "server/catalog/piece_finder.h"
#include "server/storage/blob_names.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep::server {
namespace {

constexpr size_t kPageItems = 32'768;
constexpr size_t kPageItemsWithPlaces = 8'192;

absl::Status Misfit(std::string_view how) {
  return InvalidArgument("the report does not fit the assignment: {}", how);
}

}  // namespace

absl::StatusOr<Assignment> Assignment::Make(const Catalog& catalog, Task task,
                                            std::vector<PackId> lost_packs) {
  Assignment made(std::move(task));
  made.lost_packs_ = std::move(lost_packs);
  const std::optional<LeasedManifest>& base = made.task_.save->base;
  if (!base) return made;
  const auto add = made.task_.save->BaseHasSameLayout() ? &Assignment::AddKnownOfSameLayout
                                                        : &Assignment::AddKnown;
  made.known_.reserve(made.task_.shards->write.size());
  for (const ShardRef ref : made.task_.shards->write) (made.*add)(ref, *base->manifest);
  RETURN_IF_ERROR(made.DropDamaged(catalog));
  return made;
}

absl::Status Assignment::DropDamaged(const Catalog& catalog) {
  ASSIGN_OR_RETURN(const v1::AppliedRow totals, catalog.Applied());
  if (totals.damaged_pieces() == 0) return absl::OkStatus();
  PieceSets damaged;
  for (const Known& known : known_) {
    const auto [slots, is_new] = damaged.try_emplace(PieceOf(known).id.origin);
    if (!is_new) continue;
    ASSIGN_OR_RETURN(slots->second, catalog.DamagedSlots(slots->first));
  }
  std::erase_if(known_, [&](const Known& known) {
    const PieceId id = PieceOf(known).id;
    return damaged[id.origin].Has(id.slot);
  });
  return absl::OkStatus();
}

// As in a job's every save but the first. Nothing has to be searched for.
void Assignment::AddKnownOfSameLayout(ShardRef ref, const Manifest& base) {
  if (base.piece_bytes() != kPieceBytes) return AddKnown(ref, base);
  const uint32_t part = base.PartFor(ref.shard, task_.rank);
  const PieceCut cut = base.Cut(part);
  for (uint32_t index = 0; index < cut.count(); ++index) {
    known_.push_back({ref.local, index, static_cast<uint32_t>(cut.PieceBytes(index)),
                      base.FirstPieceOf(part) + index});
  }
}

void Assignment::AddKnown(ShardRef ref, const Manifest& base) {
  const Layout& layout = *task_.save->global->layout;
  const LayoutEntry& ours = layout.entries()[layout.shard(ref.shard).entry];
  const std::optional<uint32_t> found = base.layout().Find(ours.entry.key, ours.owner);
  if (!found) return;
  const LayoutEntry& theirs = base.layout().entries()[*found];
  if (theirs.entry.kind != ours.entry.kind || theirs.entry.dtype != ours.entry.dtype) return;

  // A value's new length is not known yet, so offer what would fit the old one.
  const Box stored = Box::Whole(base.ShapeOf(*found, task_.rank));
  const int64_t length_bytes = ours.entry.kind == EntryKind::kTensor ? 0 : stored.sizes[0];
  const PieceCut cut = CutOf(layout, ref.shard, length_bytes, kPieceBytes);
  for (uint32_t index = 0; index < cut.count(); ++index) {
    const Box box = cut.Piece(index);
    if (box.ndim() != stored.ndim() || !stored.Contains(box)) continue;
    base.ForEachPiece(*found, box, task_.rank, [&](uint32_t piece, const Box& its, const Box&) {
      if (its == box)
        known_.push_back({ref.local, index, static_cast<uint32_t>(cut.PieceBytes(index)), piece});
    });
  }
}

void Assignment::NextPage(v1::AssignmentPage* page) {
  // The three lists are paged as if they were one.
  const size_t begin = items_sent_;
  items_sent_ += base_packs_ != nullptr ? kPageItemsWithPlaces : kPageItems;
  size_t passed = 0;
  const auto on_this_page = [&]<typename Item>(const std::vector<Item>& list) {
    const auto clamped = [&](size_t at) { return std::clamp(at, passed, passed + list.size()); };
    const size_t first = clamped(begin) - passed;
    const size_t end = clamped(items_sent_) - passed;
    passed += list.size();
    return std::span(list).subspan(first, end - first);
  };
  for (const ShardRef ref : on_this_page(task_.shards->write)) page->add_write(ref.local);
  for (const ShardRef ref : on_this_page(task_.shards->compare)) page->add_compare(ref.local);
  const std::span<const Known> known_here = on_this_page(known_);
  if (base_packs_ != nullptr) AddPlaces(known_here, page);
  for (const Known& known : known_here) {
    page->add_known_shards(known.local_shard);
    page->add_known_pieces(known.index);
    page->mutable_known_digests()->append(PieceOf(known).digest.encoded());
  }
  sent_ = items_sent_ >= passed;
  if (!sent_) return;
  page->set_last(true);
  page->set_piece_bytes(kPieceBytes);
  page->mutable_ticket()->set_project(task_.save->project);
  page->mutable_ticket()->set_save_id(Number(task_.save->id));
  page->mutable_ticket()->set_spread(true);
  for (const PackId pack : lost_packs_) page->add_lost_packs(pack.Encode());
}

// A piece that cannot be found is sent whole, so no failure here need fail the save.
void Assignment::AddPlaces(std::span<const Known> known, v1::AssignmentPage* page) const {
  PieceFinder finder(*base_packs_, task_.save->project);
  for (const Known& each : known) finder.Expect(PieceOf(each).id);
  finder.ReadExpected();
  for (const Known& each : known) {
    v1::PieceRead& place = *page->add_known_places();
    if (const auto at = finder.Find(PieceOf(each)); at.ok()) at->Describe(place);
  }
}

absl::Status Assignment::AddReport(const v1::ReportPage& page) {
  RETURN_IF_ERROR(CheckLimit("pieces", reported_.size() + page.pieces_size(), kMaxPieces));
  reported_.reserve(task_.shards->write.size());
  for (const v1::PieceReport& piece : page.pieces()) {
    Reported& reported = reported_.emplace_back();
    reported.local_shard = piece.shard();
    ASSIGN_OR_RETURN(reported.digest, Digest::Decode(piece.digest()));
    if (piece.pack_id().empty()) continue;
    ASSIGN_OR_RETURN(const PackId pack, PackId::Decode(piece.pack_id()));
    if (StemOf(pack.save) != StemOf(task_.save->id)) return Misfit("it names another save's pack");
    reported.id = {pack, piece.slot()};
  }
  for (const v1::ValueLength& length : page.value_lengths()) {
    RETURN_IF_ERROR(
        CheckLimit("bytes in a value", length.length_bytes(), kMaxPieces * kPieceBytes));
    value_lengths_.emplace_back(length.shard(), length.length_bytes());
  }
  for (const std::string& digest : page.replica_digests()) {
    ASSIGN_OR_RETURN(replica_digests_.emplace_back(), Digest::Decode(digest));
  }
  if (value_lengths_.size() > task_.shards->write.size() ||
      replica_digests_.size() > task_.shards->compare.size()) {
    return Misfit("it is too long");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<RankReport>> Assignment::Check(const Catalog& catalog,
                                                            ContentIndex& contents) {
  ASSIGN_OR_RETURN(const Packs packs, ReadPacks(catalog, contents));
  if (!lost_packs_.empty()) return std::nullopt;
  return MatchReport(packs);
}

// The save's lease keeps what is found here from being condemned later.
absl::StatusOr<Assignment::Packs> Assignment::ReadPacks(const Catalog& catalog,
                                                        ContentIndex& contents) {
  Packs packs;
  for (const Reported& reported : reported_) {
    if (reported.id) packs.try_emplace(reported.id->origin);
  }
  std::vector<Packs::value_type*> unread;
  for (Packs::value_type& pack : packs) unread.push_back(&pack);
  RETURN_IF_ERROR(RunOverlapped(unread.size(), [&](size_t i) {
    auto& [id, index] = *unread[i];
    // The collector forgets a condemned pack only after deleting it, hence the order.
    ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> committed, catalog.FindPack(id));
    ASSIGN_OR_RETURN(const bool condemned, catalog.IsCondemned(PackName(task_.save->project, id)));
    absl::StatusOr<PackIndex> read = PackIndex::Read(contents.blobs(), task_.save->project, id);
    if (committed || condemned || absl::IsNotFound(read.status()) ||
        absl::IsDataLoss(read.status())) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(read.status());
    index = std::make_shared<const PackIndex>(*std::move(read));
    contents.packs().Remember(index, task_.save->global->layout->shard_count());
    return absl::OkStatus();
  }));
  lost_packs_.clear();
  for (const auto& [id, index] : packs) {
    if (!index) lost_packs_.push_back(id);
  }
  return packs;
}

absl::StatusOr<RankReport> Assignment::MatchReport(const Packs& packs) const {
  const Layout& layout = *task_.save->global->layout;
  RankReport report{.shards = task_.shards, .replica_digests = replica_digests_};
  report.starts.reserve(task_.shards->write.size() + 1);
  report.pieces.Reserve(reported_.size());
  auto reported = reported_.begin();
  auto known = known_.begin();
  auto value = value_lengths_.begin();
  for (const ShardRef ref : task_.shards->write) {
    const Entry& entry = layout.EntryOf(ref.shard);
    int64_t length_bytes = 0;
    if (entry.kind != EntryKind::kTensor) {
      if (value == value_lengths_.end() || value->first != ref.local) {
        return Misfit(Quote(entry.key) + " has no length");
      }
      length_bytes = (value++)->second;
      report.value_lengths[ref.shard] = length_bytes;
    }
    const PieceCut cut = CutOf(layout, ref.shard, length_bytes, kPieceBytes);
    for (uint32_t index = 0; index < cut.count(); ++index, ++reported) {
      if (reported == reported_.end() || reported->local_shard != ref.local) {
        return Misfit(Quote(entry.key) + " lacks a piece");
      }
      const auto is_this = [&](PieceId id, int64_t length, const Digest& digest) {
        report.pieces.Add({id, digest});
        return length == cut.PieceBytes(index) && digest == reported->digest;
      };
      bool fits = false;
      if (reported->id) {
        const PackedPiece* packed = packs.at(reported->id->origin)->Find(*reported->id);
        fits = packed != nullptr &&
               is_this(packed->id, packed->form.decoded_bytes, packed->form.digest);
        if (fits) report.stored_bytes += packed->form.length_bytes;
      } else {
        const auto place = [](const Known& it) { return std::pair(it.local_shard, it.index); };
        while (known != known_.end() && place(*known) < std::pair(ref.local, index)) ++known;
        fits = known != known_.end() && place(*known) == std::pair(ref.local, index) &&
               is_this(PieceOf(*known).id, known->length_bytes, PieceOf(*known).digest);
      }
      if (!fits) return Misfit(Quote(entry.key) + " has a piece that is not where it says");
    }
    report.starts.push_back(report.pieces.size());
  }
  if (reported != reported_.end() || value != value_lengths_.end() ||
      replica_digests_.size() != task_.shards->compare.size()) {
    return Misfit("its lists have the wrong lengths");
  }
  for (const auto& [id, index] : packs) report.new_packs.push_back(index->Summary());
  return report;
}

}  // namespace shardkeep::server
