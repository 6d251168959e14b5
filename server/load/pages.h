// The pages that answer a rank's questions about an open checkpoint.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "server/catalog/content_index.h"
#include "server/catalog/piece_finder.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep::server {

// How one rank sees a manifest. It borrows the manifest.
struct RankView {
  RankView(const Manifest& manifest, const v1::Member& member);

  const Manifest& manifest;
  // Set only with the world size that saved, which alone gets each rank its own copies.
  std::optional<int> rank;
};

class ListingPages {
 public:
  ListingPages(RankView view, bool all_ranks, bool shards)
      : view_(view), all_ranks_(all_ranks), shards_(shards) {}

  void Next(v1::ListingPage* page);

 private:
  bool IsListed(uint32_t id) const;
  size_t AddEntry(uint32_t id, v1::ListingPage* page);

  const RankView view_;
  const bool all_ranks_;
  const bool shards_;
  uint32_t next_entry_ = 0;
  // The shards of the entry before that which are still to be listed.
  uint32_t next_shard_ = 0;
  uint32_t end_shard_ = 0;
};

class ReadPlanPages {
 public:
  // Checks every want. `since` is of the checkpoint that the rank holds, if any.
  static absl::StatusOr<ReadPlanPages> Make(RankView view, std::optional<RankView> since,
                                            ContentIndex& contents, std::string_view project,
                                            const v1::Wants& wants);

  int64_t wanted_bytes() const { return wanted_bytes_; }

  // DATA_LOSS names the key. The piece that could not be found is then in `lost`.
  absl::Status Next(v1::ReadPlanPage* page);
  std::optional<PackId> lost() const { return lost_; }

 private:
  struct Want {
    uint32_t entry;
    Box box;
    // Its entry in `since_`, if the rank holds that.
    std::optional<uint32_t> held_entry = {};
  };
  // A piece that holds some of a want.
  struct Overlap {
    PieceId id;
    uint32_t want;
    uint32_t piece;
  };

  ReadPlanPages(RankView view, std::optional<RankView> since, ContentIndex& contents,
                std::string_view project)
      : view_(view), since_(since), finder_(contents.packs(), project) {}

  void FindMoreOverlaps();
  absl::Status AddRead(const Overlap& overlap, v1::PlannedRead* out);
  // Returns about how many bytes of a page its held parts take.
  size_t ExpectHeld(const Overlap& overlap);
  void AddHeld(uint32_t held_entry, const Box& box, v1::PieceRead& read);

  const RankView view_;
  const std::optional<RankView> since_;
  PieceFinder finder_;
  std::vector<Want> wants_;
  bool by_pack_ = false;
  int64_t wanted_bytes_ = 0;
  size_t next_want_ = 0;
  std::vector<Overlap> overlaps_;  // Of some of the wants before that.
  size_t next_overlap_ = 0;
  std::optional<PackId> lost_;
};

}  // namespace shardkeep::server
