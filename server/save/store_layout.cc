#include "server/save/store_layout.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep::server {
namespace {

// A smaller layout costs less to repeat in each manifest than to read from a pack.
constexpr size_t kLeastSharedLayoutBytes = 256 * kKiB;
constexpr size_t kLayoutCopies = 2;

// No load would notice damage while the decoded layout is cached. So a copy is read back before one
// more checkpoint comes to depend on it.
absl::StatusOr<bool> ReadsWell(const PieceList& pieces, const Catalog& catalog,
                               Inspector& inspector) {
  PieceSets all;
  pieces.AddTo(all);
  for (const auto& [origin, slots] : all) {
    ASSIGN_OR_RETURN(const PackId home, catalog.HomeOf(origin));
    ASSIGN_OR_RETURN(const std::optional<v1::PackRecord> pack, catalog.FindPack(home));
    if (!pack) return false;
    ASSIGN_OR_RETURN(const std::optional<Findings> found,
                     inspector.Inspect(*pack, {{origin, slots}}, FullSpeed));
    if (!found || !found->damaged.empty()) return false;
  }
  return !all.empty();
}

absl::Status AddCopy(const SavePlan& save, BlobStore& blobs, LayoutHome& home) {
  ASSIGN_OR_RETURN(PackWriter writer,
                   PackWriter::Create(blobs, save.project, PackId::New(save.id), Reserve::kKeep));
  PieceList& copy = home.stored.copies.emplace_back();
  const std::shared_ptr<std::byte[]> room = TakeFrameBuffer();
  for (Bytes left = AsBytes(save.global->encoded_layout); !left.empty();) {
    const Bytes plain = left.first(std::min<size_t>(left.size(), kPieceBytes));
    left = left.subspan(plain.size());
    const Bytes encoded = Compress(1, plain, {room.get(), plain.size()});
    const Bytes stored = encoded.empty() ? plain : encoded;
    const PieceForm form{static_cast<uint32_t>(stored.size()), Digest::Of(plain),
                         encoded.empty() ? Codec::kNone : Codec::kSplitZstd,
                         static_cast<uint32_t>(plain.size())};
    copy.Add({writer.NextId(), form.digest});
    RETURN_IF_ERROR(writer.StartPiece(writer.NextId(), form));
    RETURN_IF_ERROR(writer.Append(stored));
  }
  ASSIGN_OR_RETURN(const PackIndex index, std::move(writer).Seal());
  home.new_packs.push_back(index.Summary());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LayoutHome> StoreLayout(const SavePlan& save, const Catalog& catalog,
                                       Inspector& inspector, BlobStore& blobs) {
  LayoutHome home{{save.global->layout_sha256}};
  if (save.global->encoded_layout.size() < kLeastSharedLayoutBytes) return home;
  if (save.base && save.BaseHasSameLayout()) {
    for (const PieceList& copy : save.base->manifest->stored_layout().copies) {
      ASSIGN_OR_RETURN(const bool is_sound, ReadsWell(copy, catalog, inspector));
      if (is_sound) home.stored.copies.push_back(copy);
    }
  }
  while (home.stored.copies.size() < kLayoutCopies) RETURN_IF_ERROR(AddCopy(save, blobs, home));
  return home;
}

}  // namespace shardkeep::server
