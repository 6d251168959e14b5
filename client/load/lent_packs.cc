#include "client/load/lent_packs.h"

#include "client/rpc/stream.h"
#include "common/status.h"
#include "transport/same_host.h"

namespace shardkeep::internal {

absl::StatusOr<bool> LentPacks::Fill(const PlannedRead& planned) {
  if (planned.read->pack_id() != pack_id_) RETURN_IF_ERROR(Borrow(planned.read->pack_id()));
  const absl::StatusOr<PieceRead> read = FromProto(*planned.read);
  if (!pack_->is_open() || !read.ok() || read->wanted_bytes != planned.LengthBytes()) return false;
  absl::Status produced;
  const absl::Status filled = planned.Fill(monitor_, [&](MutableBytes out) {
    return produced = reader_.Read(*read, out, [&](int64_t offset_bytes, MutableBytes stored) {
      return ReadAt(offset_bytes, stored);
    });
  });
  if (!produced.ok()) return false;
  RETURN_IF_ERROR(filled);
  return true;
}

absl::Status LentPacks::Borrow(const std::string& pack_id) {
  const Mailbox mailbox;
  v1::LendPackRequest request;
  request.set_project(project_);
  request.set_pack_id(pack_id);
  mailbox.Describe(request.mutable_mailbox());
  Stream stream(monitor_, Purpose::kControl, "DataService/LendPack");
  v1::LendPackResponse reply;
  absl::Status asked = stream.Send(Encode(request), tick_, /*last=*/true);
  if (asked.ok()) asked = stream.Receive(&reply, tick_);
  pack_id_ = pack_id;
  pack_.emplace(mailbox.Collect());
  if (asked.ok() && !pack_->is_open()) monitor_.connection().SetRemote();
  return absl::IsUnavailable(asked) ? asked : tick_();
}

absl::Status LentPacks::ReadAt(int64_t offset_bytes, MutableBytes out) const {
  const ssize_t got = pread(pack_->number(), out.data(), out.size(), offset_bytes);
  return got == std::ssize(out) ? absl::OkStatus() : Damaged("the pack is cut short");
}

}  // namespace shardkeep::internal
