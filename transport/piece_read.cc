#include "transport/piece_read.h"

#include <bit>

#include "common/limits.h"
#include "common/status.h"
#include "common/strided.h"
#include "common/validate.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/convert.h"

namespace shardkeep {
namespace {

absl::Status ReadPlain(const PieceRead& read, MutableBytes out, ReadStored read_stored) {
  if (out.size() <= kHashedAtOnceBytes) {
    RETURN_IF_ERROR(read_stored(read.offset_bytes, out));
    return DecodePiece(read.form, out, out);
  }
  Hasher hasher;
  for (size_t at = 0; at < out.size(); at += kHashedAtOnceBytes) {
    const MutableBytes part = out.subspan(at, std::min(kHashedAtOnceBytes, out.size() - at));
    RETURN_IF_ERROR(read_stored(read.offset_bytes + static_cast<int64_t>(at), part));
    hasher.Add(part);
  }
  return hasher.Finish() == read.form.digest ? absl::OkStatus()
                                             : Damaged("a piece fails its checksum");
}

}  // namespace

static_assert(static_cast<int>(Codec::kSplitZstd) == v1::Codec_MAX);

void ToProto(const PieceForm& form, v1::PieceHeader* out) {
  out->set_length_bytes(form.length_bytes);
  out->mutable_digest()->assign(form.digest.encoded());
  out->set_codec(static_cast<v1::Codec>(form.codec));
  if (form.codec != Codec::kNone) out->set_decoded_bytes(form.decoded_bytes);
}

absl::StatusOr<PieceForm> MakeForm(uint32_t length_bytes, std::string_view digest, int codec,
                                   uint32_t decoded_bytes) {
  if (!v1::Codec_IsValid(codec)) {
    return Error(absl::StatusCode::kUnimplemented, "piece codec {} needs a newer Shardkeep", codec);
  }
  PieceForm form{.length_bytes = length_bytes, .codec = static_cast<Codec>(codec)};
  if (form.codec != Codec::kNone) form.decoded_bytes = decoded_bytes;
  if (length_bytes == 0) return InvalidArgument("a piece has no bytes");
  if (length_bytes > form.decoded_bytes) return InvalidArgument("a piece grew by being encoded");
  RETURN_IF_ERROR(CheckLimit("bytes in a piece", form.decoded_bytes, kPieceBytes));
  ASSIGN_OR_RETURN(form.digest, Digest::Decode(digest));
  return form;
}

absl::StatusOr<PieceForm> FromProto(const v1::PieceHeader& header) {
  return MakeForm(header.length_bytes(), header.digest(), header.codec(), header.decoded_bytes());
}

absl::StatusOr<PieceRead> FromProto(const v1::PieceRead& asked) {
  RETURN_IF_ERROR(CheckLimit("bytes in a pack", asked.offset_bytes(), kMaxPackBytes));
  PieceRead read{asked.pack_id(), static_cast<int64_t>(asked.offset_bytes())};
  ASSIGN_OR_RETURN(read.form, FromProto(asked.piece()));
  read.wanted_bytes = read.form.decoded_bytes;
  if (!asked.has_region()) return read;

  read.region = FromProto(asked.region());
  read.piece_sizes.assign(asked.piece_sizes().begin(), asked.piece_sizes().end());
  ASSIGN_OR_RETURN(const int64_t elements, TensorBytes(read.piece_sizes, 1));
  RETURN_IF_ERROR(ValidateBox(*read.region, read.piece_sizes));
  if (read.region->empty() || read.form.decoded_bytes % elements != 0) {
    return InvalidArgument("a read's region and sizes do not fit its piece");
  }
  read.element_bytes = read.form.decoded_bytes / elements;
  read.wanted_bytes = read.region->elements() * read.element_bytes;
  return read;
}

absl::StatusOr<HeldElements> HeldElements::Of(const v1::HeldElements& asked,
                                              const PieceRead& read) {
  const auto misfit = [] {
    return InvalidArgument("what a read holds does not fit what it wants");
  };
  RETURN_IF_ERROR(CheckLimit("held parts in a read", asked.parts_size(), kMaxHeldParts));
  const Dims sizes(asked.sizes().begin(), asked.sizes().end());
  ASSIGN_OR_RETURN(const int64_t elements, TensorBytes(sizes, 1));
  const uint32_t word_bytes = asked.word_bytes();
  if (elements == 0 || !std::has_single_bit(word_bytes) || word_bytes > 8 ||
      read.wanted_bytes % elements != 0 || read.wanted_bytes % word_bytes != 0) {
    return misfit();
  }
  HeldElements held{sizes, read.wanted_bytes / elements, static_cast<int>(word_bytes)};
  for (const v1::HeldElements::Part& listed : asked.parts()) {
    Part& part = held.parts.emplace_back();
    ASSIGN_OR_RETURN(part.read, FromProto(listed.read()));
    part.box = FromProto(listed.box());
    RETURN_IF_ERROR(ValidateBox(part.box, sizes));
    if (part.box.elements() * held.element_bytes != part.read.wanted_bytes) return misfit();
  }
  return held;
}

absl::Status ElementReader::Read(const PieceRead& read, MutableBytes out, ReadStored read_stored) {
  if (!read.region) return ReadWhole(read, out, read_stored);
  if (!kept_) kept_ = TakeFrameBuffer();
  if (kept_piece_ != std::tie(read.pack_id, read.offset_bytes, read.form)) {
    RETURN_IF_ERROR(ReadWhole(read, {kept_.get(), read.form.decoded_bytes}, read_stored));
    kept_piece_.emplace(read.pack_id, read.offset_bytes, read.form);
  }
  Strides(read.piece_sizes, read.element_bytes).Gather(kept_.get(), *read.region, out.data());
  return absl::OkStatus();
}

absl::Status ElementReader::ReadWhole(const PieceRead& read, MutableBytes out,
                                      ReadStored read_stored) {
  kept_piece_.reset();
  word_bytes_ = 0;
  if (read.form.codec == Codec::kNone) return ReadPlain(read, out, read_stored);
  const std::shared_ptr<std::byte[]> scratch = TakeFrameBuffer();
  const MutableBytes stored(scratch.get(), read.form.length_bytes);
  RETURN_IF_ERROR(read_stored(read.offset_bytes, stored));
  word_bytes_ = WordBytes(stored);
  return DecodePiece(read.form, stored, out);
}

}  // namespace shardkeep
