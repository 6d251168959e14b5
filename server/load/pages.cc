#include "server/load/pages.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"
#include "transport/convert.h"
#include "transport/piece_read.h"

namespace shardkeep::server {
namespace {

// A page waits for the indexes of its packs, and its reader waits for the page.
constexpr size_t kUnreadPacksInPage = 96;
// A load of more pieces goes through its packs more than once.
constexpr size_t kOverlapsSortedAtOnce = 1 << 20;

// An upper bound, which is cheaper than asking protobuf for each item's size.
size_t EncodedBytes(const Box& box) { return 16 + 20 * box.ndim(); }
size_t EncodedReadBytes(const Box& box) { return 64 + 3 * EncodedBytes(box); }

// A read of `box`, which lies in the piece. Both are in the tensor's coordinates.
void DescribeRead(const PieceFinder::Location& at, const Box& piece_box, const Box& box,
                  v1::PieceRead& read) {
  at.Describe(read);
  if (box == piece_box) return;
  ToProto(box.RelativeTo(piece_box), read.mutable_region());
  read.mutable_piece_sizes()->Assign(piece_box.sizes.begin(), piece_box.sizes.end());
}

// The entry of an older checkpoint that a tensor could have been loaded from.
std::optional<uint32_t> Counterpart(const LayoutEntry& now, const RankView& since) {
  const Layout& layout = since.manifest.layout();
  const std::optional<uint32_t> found = layout.Find(now.entry.key, now.owner);
  if (!found || now.entry.kind != EntryKind::kTensor) return std::nullopt;
  const Entry& then = layout.entries()[*found].entry;
  const bool fits =
      then.kind == now.entry.kind && then.dtype == now.entry.dtype && then.shape == now.entry.shape;
  return fits ? found : std::nullopt;
}

}  // namespace

RankView::RankView(const Manifest& manifest, const v1::Member& member) : manifest(manifest) {
  if (static_cast<int>(member.world_size()) == manifest.layout().world_size()) rank = member.rank();
}

bool ListingPages::IsListed(uint32_t id) const {
  const std::vector<LayoutEntry>& entries = view_.manifest.layout().entries();
  if (entries[id].is_uneven()) return view_.manifest.layout().CopyFor(id, view_.rank) == id;
  if (!entries[id].owner || all_ranks_) return true;
  if (view_.rank) return entries[id].owner == view_.rank;
  return view_.manifest.layout().IsFirstOfKey(id);
}

size_t ListingPages::AddEntry(uint32_t id, v1::ListingPage* page) {
  const Manifest& manifest = view_.manifest;
  const LayoutEntry& entry = manifest.layout().entries()[id];
  const LayoutEntry& stored = manifest.layout().Stored(id);
  v1::ListedEntry& out = *page->add_entries();
  out.set_id(id);
  ToProto(entry.entry, out.mutable_entry());
  if (entry.is_uneven()) {
    out.mutable_entry()->set_per_rank(false);
    out.set_replicas_differ(true);
  } else if (entry.owner) {
    out.set_owner(*entry.owner);
  }
  if (const auto holder = manifest.layout().Holder(id, view_.rank)) out.set_holder(*holder);
  const uint32_t end = stored.first_shard + stored.shard_count;
  if (manifest.HasCopies(stored.first_shard, end)) out.set_replicas_differ(true);
  if (entry.entry.kind != EntryKind::kTensor) {
    out.mutable_entry()->add_shape(manifest.ShapeOf(id, view_.rank)[0]);
  } else if (shards_) {
    next_shard_ = stored.first_shard;
    end_shard_ = end;
  }
  return out.ByteSizeLong() + 4;
}

void ListingPages::Next(v1::ListingPage* page) {
  const Layout& layout = view_.manifest.layout();
  for (size_t bytes = 0; bytes < kPageBytes / 2;) {
    if (next_shard_ < end_shard_) {
      const EntryBox shard = layout.shard(next_shard_);
      v1::ListedShard& out = *page->add_shards();
      out.set_entry_id(next_entry_ - 1);
      out.set_rank(layout.WriterOf(next_shard_++));
      ToProto(shard.box, out.mutable_box());
      bytes += EncodedBytes(shard.box);
    } else if (next_entry_ == layout.entries().size()) {
      page->set_last(true);
      return;
    } else if (const uint32_t id = next_entry_++; IsListed(id)) {
      bytes += AddEntry(id, page);
    }
  }
}

absl::StatusOr<ReadPlanPages> ReadPlanPages::Make(RankView view, std::optional<RankView> since,
                                                  ContentIndex& contents, std::string_view project,
                                                  const v1::Wants& wants) {
  const std::vector<LayoutEntry>& entries = view.manifest.layout().entries();
  ReadPlanPages pages(view, since, contents, project);
  pages.by_pack_ = wants.streamed();
  pages.wants_.reserve(wants.wants_size());
  for (const v1::Want& want : wants.wants()) {
    if (want.entry_id() >= entries.size()) {
      return InvalidArgument("the checkpoint has no entry {}", want.entry_id());
    }
    const Entry& entry = entries[want.entry_id()].entry;
    const Box& box = pages.wants_.emplace_back(want.entry_id(), FromProto(want.box())).box;
    if (const absl::Status fits =
            ValidateBox(box, view.manifest.ShapeOf(want.entry_id(), view.rank));
        !fits.ok()) {
      return Annotate(fits, Quote(entry.key));
    }
    if (since && want.held()) {
      pages.wants_.back().held_entry = Counterpart(entries[want.entry_id()], *since);
    }
    pages.wanted_bytes_ +=
        std::min(box.elements() * ElementBytes(entry.dtype), INT64_MAX - pages.wanted_bytes_);
  }
  return pages;
}

// Each rank's pack holds a shard of every tensor. A client that read the pages as they came in the
// order of its wants would go back to every pack for every page. The manifest alone gives this
// order, so it is the same for all readers, whatever is cached and wherever pieces have moved.
void ReadPlanPages::FindMoreOverlaps() {
  overlaps_.clear();
  next_overlap_ = 0;
  for (; next_want_ < wants_.size() && overlaps_.size() < kOverlapsSortedAtOnce; ++next_want_) {
    const Want& want = wants_[next_want_];
    view_.manifest.ForEachPiece(
        want.entry, want.box, view_.rank, [&](uint32_t piece, const Box&, const Box&) {
          overlaps_.push_back(
              {view_.manifest.pieces()[piece].id, static_cast<uint32_t>(next_want_), piece});
        });
  }
  if (by_pack_) std::ranges::stable_sort(overlaps_, {}, &Overlap::id);
}

absl::Status ReadPlanPages::Next(v1::ReadPlanPage* page) {
  if (next_overlap_ == overlaps_.size()) FindMoreOverlaps();
  size_t end = next_overlap_;
  for (size_t bytes = 0; end < overlaps_.size() && bytes < kPageBytes / 2 &&
                         finder_.unread_packs() < kUnreadPacksInPage;
       ++end) {
    finder_.Expect(overlaps_[end].id);
    bytes += EncodedReadBytes(wants_[overlaps_[end].want].box) + ExpectHeld(overlaps_[end]);
  }
  finder_.ReadExpected();
  for (; next_overlap_ < end; ++next_overlap_) {
    RETURN_IF_ERROR(AddRead(overlaps_[next_overlap_], page->add_reads()));
  }
  page->set_last(end == overlaps_.size() && next_want_ == wants_.size());
  return absl::OkStatus();
}

absl::Status ReadPlanPages::AddRead(const Overlap& overlap, v1::PlannedRead* out) {
  const absl::StatusOr<PieceFinder::Location> at =
      finder_.Find(view_.manifest.pieces()[overlap.piece]);
  if (absl::IsDataLoss(at.status())) {
    lost_ = overlap.id.origin;
    const std::string& key =
        view_.manifest.layout().entries()[wants_[overlap.want].entry].entry.key;
    return Error({Reason::kDamaged, {key}},
                 "{} is lost ({}); 'shardkeep verify' lists what is affected", Quote(key),
                 Message(at.status()));
  }
  RETURN_IF_ERROR(at.status());
  const Want& want = wants_[overlap.want];
  const Box piece_box = view_.manifest.BoxOf(overlap.piece);
  const Box box = Intersect(piece_box, want.box).value_or(Box());
  out->set_want(overlap.want);
  ToProto(box, out->mutable_box());
  DescribeRead(*at, piece_box, box, *out->mutable_read());
  if (want.held_entry) AddHeld(*want.held_entry, box, *out->mutable_read());
  return absl::OkStatus();
}

size_t ReadPlanPages::ExpectHeld(const Overlap& overlap) {
  const Want& want = wants_[overlap.want];
  if (!want.held_entry || !since_) return 0;
  const Box box = Intersect(view_.manifest.BoxOf(overlap.piece), want.box).value_or(Box());
  int64_t parts = 0;
  since_->manifest.ForEachPiece(*want.held_entry, box, since_->rank,
                                [&](uint32_t piece, const Box&, const Box&) {
                                  if (++parts <= kMaxHeldParts)
                                    finder_.Expect(since_->manifest.pieces()[piece].id);
                                });
  return std::min(parts, kMaxHeldParts) * EncodedReadBytes(box);
}

// Where the older elements are lost, or are scattered over too many pieces, the read stays whole.
void ReadPlanPages::AddHeld(uint32_t held_entry, const Box& box, v1::PieceRead& read) {
  if (!since_) return;
  const Manifest& manifest = since_->manifest;
  v1::HeldElements& held = *read.mutable_held();
  held.mutable_sizes()->Assign(box.sizes.begin(), box.sizes.end());
  held.set_word_bytes(WordBytes(manifest.layout().entries()[held_entry].entry.dtype));
  bool is_whole = true;
  const auto add = [&](uint32_t piece, const Box& piece_box, const Box& overlap) {
    is_whole &= held.parts_size() < kMaxHeldParts;
    if (!is_whole) return;
    const absl::StatusOr<PieceFinder::Location> at = finder_.Find(manifest.pieces()[piece]);
    is_whole = at.ok();
    if (!is_whole) return;
    v1::HeldElements::Part& part = *held.add_parts();
    DescribeRead(*at, piece_box, overlap, *part.mutable_read());
    ToProto(overlap.RelativeTo(box), part.mutable_box());
  };
  manifest.ForEachPiece(held_entry, box, since_->rank, add);
  if (!is_whole) read.clear_held();
}

}  // namespace shardkeep::server
