// How elements differ from an earlier version of themselves. A delta is only ever sent, and never
// stored. docs/protocol.md has the bytes.
#pragma once

#include <memory>
#include <optional>

#include "common/codec.h"
#include "shardkeep/box.h"

namespace shardkeep {

// The words that changed, and by how much. A small step of a float is a small step of its bits as
// an integer, even where a carry flips many of them.
class Delta {
 public:
  // Both have the same size: a multiple of `word_bytes`, and at most kPieceBytes.
  static Delta Between(int word_bytes, Bytes before, Bytes after);
  // Nothing unless `encoded` is a delta for elements of this size.
  static std::optional<Delta> Decode(Bytes encoded, size_t elements_bytes);

  int word_bytes() const { return word_bytes_; }

  // Gives the part of `room` that it used, or nothing if that is too small.
  Bytes Encode(MutableBytes room) const;
  // Turns `before` into `after`. Any other elements of that size become nonsense.
  void ApplyTo(MutableBytes elements) const;
  // The delta for `region` alone, where all the elements have the shape `sizes`.
  Delta Within(const Dims& sizes, int64_t element_bytes, const Box& region) const;

 private:
  Delta(int word_bytes, size_t most_gaps, size_t most_changes);

  int word_bytes_;
  // How many words are passed over before each that changed. 255 passes over so many, and goes on.
  std::unique_ptr<std::byte[]> gaps_;
  size_t gaps_bytes_ = 0;
  // A word for each change: its size, with the sign in the lowest bit.
  std::unique_ptr<std::byte[]> steps_;
  size_t changes_ = 0;
};

// The shortest way to send some elements.
struct Shortest {
  enum class Kind : uint8_t { kPlain, kCompressed, kDelta };

  // `delta` leads to `elements`. `room` is no smaller than they are.
  static Shortest Of(const Delta& delta, Bytes elements, MutableBytes room);

  Kind kind;
  // The elements themselves, or the front of `room`.
  Bytes bytes;
};

}  // namespace shardkeep
