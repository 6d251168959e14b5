// Reading the wanted elements of stored pieces, which the server and a client on its host do alike.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/codec.h"
#include "shardkeep/box.h"

namespace shardkeep {

namespace v1 {
class HeldElements;
class PieceHeader;
class PieceRead;
}  // namespace v1

// A v1::PieceRead that makes sense.
struct PieceRead {
  std::string pack_id;
  int64_t offset_bytes = 0;
  PieceForm form;
  int64_t wanted_bytes = 0;
  // The rest is for a part of a piece.
  std::optional<Box> region;
  Dims piece_sizes;
  int64_t element_bytes = 0;
};

// A v1::HeldElements that makes sense for its read.
struct HeldElements {
  struct Part {
    PieceRead read;
    Box box;
  };

  static absl::StatusOr<HeldElements> Of(const v1::HeldElements& held, const PieceRead& read);

  Dims sizes;
  int64_t element_bytes = 0;
  int word_bytes = 0;
  // They lie inside `sizes`, but may leave gaps.
  std::vector<Part> parts = {};
};

void ToProto(const PieceForm& form, v1::PieceHeader* out);
absl::StatusOr<PieceForm> FromProto(const v1::PieceHeader& header);
absl::StatusOr<PieceForm> MakeForm(uint32_t length_bytes, std::string_view digest, int codec,
                                   uint32_t decoded_bytes);
absl::StatusOr<PieceRead> FromProto(const v1::PieceRead& read);

// Fills its second argument from an offset in a pack.
using ReadStored = absl::FunctionRef<absl::Status(int64_t, MutableBytes)>;

// Checks each piece whole. It keeps the last that it took a part of, since the next read often
// wants another part of it.
class ElementReader {
 public:
  // `out` has read.wanted_bytes. Damage is DATA_LOSS.
  absl::Status Read(const PieceRead& read, MutableBytes out, ReadStored read_stored);

  // What the last piece was compressed with, or 0.
  int word_bytes() const { return word_bytes_; }

 private:
  absl::Status ReadWhole(const PieceRead& read, MutableBytes out, ReadStored read_stored);

  std::shared_ptr<std::byte[]> kept_;
  std::optional<std::tuple<std::string, int64_t, PieceForm>> kept_piece_;
  int word_bytes_ = 0;
};

}  // namespace shardkeep
