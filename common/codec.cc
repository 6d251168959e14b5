#include "common/codec.h"

#include <zstd.h>

#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>

#include "common/limits.h"
#include "common/status.h"
#include "common/zstd_frames.h"

namespace shardkeep {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kSmallestWorthwhile = 256;
// In a piece's first byte, beside the size of its words.
constexpr std::byte kPaired{0x10};
// Pairing helps only if its two halves fall in different blocks of zstd's.
constexpr size_t kSmallestPaired = size_t{2} * ZSTD_BLOCKSIZE_MAX;

// Rotating a float left by one bit brings its exponent to the top, and its sign to the bottom.
template <typename Word>
void Split(const std::byte* __restrict words, size_t count, std::byte* __restrict planes,
           std::byte* __restrict tops) {
  for (size_t i = 0; i < count; ++i) {
    Word word;
    std::memcpy(&word, words + i * sizeof word, sizeof word);
    word = word << 1 | word >> (8 * sizeof word - 1);
    for (size_t plane = 0; plane + 1 < sizeof word; ++plane) {
      planes[plane * count + i] = static_cast<std::byte>(word >> 8 * plane);
    }
    tops[i] = static_cast<std::byte>(word >> 8 * (sizeof word - 1));
  }
}

template <typename Word>
void Join(const std::byte* __restrict planes, const std::byte* __restrict tops, size_t count,
          std::byte* __restrict words) {
  for (size_t i = 0; i < count; ++i) {
    Word word = static_cast<Word>(tops[i]) << 8 * (sizeof word - 1);
    for (size_t plane = 0; plane + 1 < sizeof word; ++plane) {
      word |= static_cast<Word>(planes[plane * count + i]) << 8 * plane;
    }
    word = word >> 1 | word << (8 * sizeof word - 1);
    std::memcpy(words + i * sizeof word, &word, sizeof word);
  }
}

// The lowest of 16 neighbouring values that nearly all of `tops` have, judging by a sample.
std::optional<uint8_t> CommonBase(Bytes tops) {
  constexpr int kSamples = 1024;
  std::array<int, 256> counts{};
  const size_t stride =
      (tops.size() / kSamples - 1) | 1;  // Odd, so as to cross a matrix's columns.
  for (size_t i = 0; i < kSamples; ++i) ++counts[std::to_integer<size_t>(tops[i * stride])];
  std::optional<uint8_t> base;
  int most = kSamples - kSamples / 128;
  for (int low = 0; low + 16 <= std::ssize(counts); ++low) {
    if (const int inside = std::reduce(&counts[low], &counts[low] + 16); inside >= most) {
      most = inside;
      base = low;
    }
  }
  return base;
}

// Trades the high nibbles of the first half of `tops` for the low nibbles of the second. Above
// their common base, that leaves zstd half as many symbols to code, and then a run of zeros.
void TradeNibbles(MutableBytes tops, uint8_t subtract_first, uint8_t add_after) {
  const size_t half = tops.size() / 2;
  auto* __restrict first = reinterpret_cast<uint8_t*>(tops.data());
  auto* __restrict second = first + half;
  for (size_t i = 0; i < half; ++i) {
    const uint8_t a = first[i] - subtract_first;
    const uint8_t b = second[i] - subtract_first;
    first[i] = ((a & 0x0f) | b << 4) + add_after;
    second[i] = ((b & 0xf0) | a >> 4) + add_after;
  }
}

bool Expand(Bytes encoded, MutableBytes elements) {
  const size_t word_bytes = WordBytes(encoded);
  if (!std::has_single_bit(word_bytes) || word_bytes > 8 || elements.size() % word_bytes != 0) {
    return false;
  }
  const size_t count = elements.size() / word_bytes;
  const bool paired = (encoded[0] & kPaired) == kPaired;
  const size_t frame_at = 1 + elements.size() - count + (paired ? 1 : 0);
  if (encoded.size() < frame_at) return false;
  if (word_bytes == 1) return !paired && Inflate(encoded.subspan(frame_at), elements) == count;

  const std::shared_ptr<std::byte[]> tops = TakeFrameBuffer();
  if (Inflate(encoded.subspan(frame_at), {tops.get(), count}) != count) return false;
  if (paired) TradeNibbles({tops.get(), count}, 0, std::to_integer<uint8_t>(encoded[frame_at - 1]));
  const auto join = word_bytes == 2   ? Join<uint16_t>
                    : word_bytes == 4 ? Join<uint32_t>
                                      : Join<uint64_t>;
  join(&encoded[1], tops.get(), count, elements.data());
  return true;
}

}  // namespace

int WordBytes(DType dtype) {
  if (dtype == DType::kBcomplex32) return 2;
  if (dtype < DType::kFloat16 || dtype > DType::kComplex128) return 1;
  return static_cast<int>(ElementBytes(dtype)) / (dtype >= DType::kComplex32 ? 2 : 1);
}

int WordBytes(Bytes encoded) {
  return encoded.empty() ? 0 : std::to_integer<int>(encoded[0] & ~kPaired);
}

Bytes Compress(int word_bytes, Bytes elements, MutableBytes room) {
  CHECK(elements.size() <= kPieceBytes && room.size() >= elements.size());
  if (elements.size() < kSmallestWorthwhile || elements.size() % word_bytes != 0) return {};
  const size_t count = elements.size() / word_bytes;
  room[0] = static_cast<std::byte>(word_bytes);
  size_t frame_at = 1 + elements.size() - count;
  std::shared_ptr<std::byte[]> scratch;
  Bytes tops = elements;
  if (word_bytes > 1) {
    scratch = TakeFrameBuffer();
    const auto split = word_bytes == 2   ? Split<uint16_t>
                       : word_bytes == 4 ? Split<uint32_t>
                                         : Split<uint64_t>;
    split(elements.data(), count, &room[1], scratch.get());
    tops = {scratch.get(), count};
    if (const auto base = count >= kSmallestPaired ? CommonBase(tops) : std::nullopt) {
      TradeNibbles({scratch.get(), count}, *base, 0);
      room[0] |= kPaired;
      room[frame_at++] = std::byte{*base};
    }
  }
  const size_t most_bytes = elements.size() - elements.size() / 32;
  const std::optional<size_t> frame_bytes =
      Deflate(tops, word_bytes > 1 ? Redundancy::kFrequencies : Redundancy::kRepeats,
              room.subspan(frame_at, most_bytes - frame_at));
  return frame_bytes ? room.first(frame_at + *frame_bytes) : Bytes();
}

absl::Status DecodePiece(const PieceForm& form, Bytes stored, MutableBytes elements) {
  CHECK(stored.size() == form.length_bytes && elements.size() == form.decoded_bytes &&
        elements.size() <= kPieceBytes);
  if (form.codec == Codec::kSplitZstd) {
    if (!Expand(stored, elements)) return Damaged("a piece cannot be decompressed");
  } else if (stored.data() != elements.data()) {
    CopyBytes(stored, elements.data());
  }
  if (Digest::Of(elements) != form.digest) return Damaged("a piece fails its checksum");
  return absl::OkStatus();
}

}  // namespace shardkeep
