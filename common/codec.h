// How a piece's elements become the bytes that are stored and sent.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "common/digest.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

// The numbers are those of the wire API and the stored format.
enum class Codec : uint8_t {
  kNone = 0,
  // The exponents of weights are alike, and their other bits are noise. So the exponents are
  // gathered and compressed, and the rest is left alone. docs/format.md has the bytes.
  kSplitZstd,
};

// Describes one piece's bytes.
struct PieceForm {
  uint32_t length_bytes = 0;
  // Of the elements, whatever the codec.
  Digest digest = {};
  Codec codec = Codec::kNone;
  // The size of the elements.
  uint32_t decoded_bytes = length_bytes;

  // The form of what Compress has made of the same elements.
  PieceForm CompressedTo(Bytes encoded) const {
    return {static_cast<uint32_t>(encoded.size()), digest, Codec::kSplitZstd, decoded_bytes};
  }

  friend bool operator==(const PieceForm&, const PieceForm&) = default;
};

// The size of the floats in an element, or 1 if it has none wider than a byte.
int WordBytes(DType dtype);
// The size that an encoded piece was compressed with.
int WordBytes(Bytes encoded);

// Encodes with kSplitZstd into `room`, which is no smaller than `elements`. Gives the part of
// `room` that it used, or nothing if that would save too little to be worth decoding.
Bytes Compress(int word_bytes, Bytes elements, MutableBytes room);

// Fills `elements`, which has form.decoded_bytes, and checks the digest. Otherwise DATA_LOSS. With
// no codec the two may be the same memory.
absl::Status DecodePiece(const PieceForm& form, Bytes stored, MutableBytes elements);

}  // namespace shardkeep
