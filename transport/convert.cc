#include "transport/convert.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/validate.h"

namespace shardkeep {
namespace {

// Trailers hold 8 KiB by default. The message is sent twice, once percent-encoded.
constexpr size_t kMaxMessageText = 1400;
constexpr size_t kMaxKeysText = 1000;

constexpr char kDetailType[] = "type.googleapis.com/shardkeep.v1.ErrorDetail";

static_assert(static_cast<int>(DType::kBcomplex32) == v1::Dtype_MAX);
static_assert(static_cast<int>(EntryKind::kFile) == v1::EntryKind_MAX);
static_assert(static_cast<int>(Reason::kObjectStore) == v1::Reason_MAX);

}  // namespace

void ToProto(const Box& box, v1::Box* out) {
  out->mutable_offsets()->Assign(box.offsets.begin(), box.offsets.end());
  out->mutable_sizes()->Assign(box.sizes.begin(), box.sizes.end());
}

void ToProto(const Entry& entry, v1::Entry* out) {
  out->set_key(entry.key);
  out->set_kind(static_cast<v1::EntryKind>(entry.kind));
  out->set_dtype(static_cast<v1::Dtype>(entry.dtype));
  out->mutable_shape()->Assign(entry.shape.begin(), entry.shape.end());
  if (!entry.nesting.empty()) out->set_nesting(entry.nesting);
  if (!entry.tied_to.empty()) out->set_tied_to(entry.tied_to);
  out->set_per_rank(entry.per_rank);
  out->set_from_numpy(entry.from_numpy);
  out->set_may_differ(entry.may_differ);
}

Box FromProto(const v1::Box& box) {
  return {Dims(box.offsets().begin(), box.offsets().end()),
          Dims(box.sizes().begin(), box.sizes().end())};
}

absl::StatusOr<Entry> FromProto(const v1::Entry& entry) {
  if (!v1::EntryKind_IsValid(entry.kind())) {
    return InvalidArgument("{}: unknown entry kind {}", Quote(entry.key()),
                           static_cast<int>(entry.kind()));
  }
  const absl::StatusOr<DType> dtype =
      entry.kind() == v1::ENTRY_KIND_TENSOR ? DTypeFromNumber(entry.dtype()) : DType::kUint8;
  if (!dtype.ok()) return Annotate(dtype.status(), Quote(entry.key()));
  Entry out{.key = entry.key(),
            .kind = static_cast<EntryKind>(entry.kind()),
            .dtype = *dtype,
            .shape = Dims(entry.shape().begin(), entry.shape().end()),
            .nesting = entry.nesting(),
            .tied_to = entry.tied_to(),
            .per_rank = entry.per_rank(),
            .from_numpy = entry.from_numpy(),
            .may_differ = entry.may_differ()};
  RETURN_IF_ERROR(ValidateEntry(out));
  return out;
}

Retention FromProto(const v1::Retention& policy) {
  const auto count = [](uint32_t it) {
    return static_cast<int>(std::min<uint32_t>(it, INT32_MAX));
  };
  const auto wide = [](uint64_t it) {
    return static_cast<int64_t>(std::min<uint64_t>(it, INT64_MAX));
  };
  return {.keep_last = count(policy.keep_last()),
          .keep_every_steps = wide(policy.keep_every_steps()),
          .keep_best = count(policy.keep_best()),
          .best_label = policy.best_label(),
          .best_is_highest = policy.best_is_highest(),
          .keep_within = absl::Seconds(wide(policy.keep_within_seconds())),
          .keep_unscored = policy.keep_unscored()};
}

absl::Status ValidateMember(const v1::Member& member) {
  RETURN_IF_ERROR(CheckLimit("ranks", member.world_size(), kMaxRanks));
  RETURN_IF_ERROR(CheckLimit("bytes in a job id", member.job().size(), kMaxNameBytes));
  RETURN_IF_ERROR(CheckLimit("bytes in a group name", member.group().size(), kMaxNameBytes));
  if (member.rank() >= member.world_size()) {
    return InvalidArgument("there is no rank {} in a world size of {}", member.rank(),
                           member.world_size());
  }
  if (member.job().empty() && member.world_size() > 1) {
    return InvalidArgument("a call by {} ranks needs a job id that they share",
                           member.world_size());
  }
  return absl::OkStatus();
}

WireStatus ToWire(const absl::Status& status) {
  if (status.ok()) return {};
  v1::ErrorStatus trailer;
  trailer.set_code(static_cast<int>(status.code()));
  trailer.set_message(Shorten(Message(status), kMaxMessageText));
  v1::ErrorStatus::Detail& any = *trailer.add_details();
  any.set_type_url(kDetailType);

  const ErrorInfo info = GetErrorInfo(status);
  v1::ErrorDetail& detail = *any.mutable_value();
  detail.set_reason(static_cast<v1::Reason>(info.reason));
  detail.mutable_ranks()->Assign(info.ranks.begin(), info.ranks.end());
  size_t keys_bytes = 0;
  for (const std::string& key : info.keys) {
    keys_bytes += key.size();
    if (keys_bytes <= kMaxKeysText) detail.add_keys(key);
  }
  return {trailer.code(), trailer.message(), trailer.SerializeAsString()};
}

absl::Status FromWire(const WireStatus& status) {
  ErrorInfo info;
  v1::ErrorStatus trailer;
  if (trailer.ParseFromString(status.details) && trailer.details_size() > 0 &&
      trailer.details(0).type_url() == kDetailType) {
    const v1::ErrorDetail& detail = trailer.details(0).value();
    info = {static_cast<Reason>(detail.reason()),
            {detail.keys().begin(), detail.keys().end()},
            {detail.ranks().begin(), detail.ranks().end()}};
  }
  return MakeError(static_cast<absl::StatusCode>(status.code), status.message, info);
}

absl::Status FromDetails(const std::string& details) {
  if (details.empty()) return absl::OkStatus();
  v1::ErrorStatus trailer;
  if (!trailer.ParseFromString(details) || trailer.code() == 0) {
    return absl::UnavailableError("the call's status is malformed");
  }
  return FromWire({trailer.code(), trailer.message(), details});
}

}  // namespace shardkeep
