#include "common/delta.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/limits.h"
#include "common/status.h"
#include "common/zstd_frames.h"

namespace shardkeep {
namespace {

constexpr uint8_t kGapGoesOn = 255;
// The size of the words, and the length of the frame of gaps.
constexpr size_t kDeltaHeaderBytes = 1 + sizeof(uint32_t);
// Compared before any of its changes is recorded. It stays in the CPU's first cache meanwhile.
constexpr size_t kComparedAtOnceBytes = 4 * kKiB;

template <typename Word>
Word WordAt(const std::byte* words, size_t index) {
  Word word;
  std::memcpy(&word, words + index * sizeof word, sizeof word);
  return word;
}

template <typename Word>
void SetWord(std::byte* words, size_t index, Word word) {
  std::memcpy(words + index * sizeof word, &word, sizeof word);
}

// Calls `use` with a word of that size.
void WithWord(int word_bytes, const auto& use) {
  if (word_bytes == 1) return use(uint8_t{});
  if (word_bytes == 2) return use(uint16_t{});
  return word_bytes == 4 ? use(uint32_t{}) : use(uint64_t{});
}

// Lists the words that differ, and returns how many do. Where changes fall is chance, so a branch
// on them would be mispredicted at every one.
template <typename Word>
size_t FindChanges(const std::byte* before, const std::byte* after, size_t bytes, uint16_t* found) {
  constexpr size_t kLanes = 8 / sizeof(Word);  // In a uint64_t.
  std::array<uint16_t, kComparedAtOnceBytes / sizeof(uint64_t) + 1> groups;
  size_t group_count = 0;
  for (size_t i = 0; i < bytes / sizeof(uint64_t); ++i) {
    groups[group_count] = i;
    group_count += WordAt<uint64_t>(before, i) != WordAt<uint64_t>(after, i) ? 1 : 0;
  }
  size_t count = 0;
  const auto compare = [&](size_t i) {
    found[count] = i;
    count += WordAt<Word>(before, i) != WordAt<Word>(after, i) ? 1 : 0;
  };
  for (size_t g = 0; g < group_count; ++g) {
    for (size_t lane = 0; lane < kLanes; ++lane) compare(groups[g] * kLanes + lane);
  }
  for (size_t i = bytes / sizeof(uint64_t) * kLanes; i < bytes / sizeof(Word); ++i) compare(i);
  return count;
}

// Returns the end of what it wrote.
std::byte* WriteGap(size_t words, std::byte* out) {
  for (; words >= kGapGoesOn; words -= kGapGoesOn) *out++ = std::byte{kGapGoesOn};
  *out = static_cast<std::byte>(words);
  return out + 1;
}

// Where the element at `index` of a row-major whole comes among those of `region`, if it does.
std::optional<int64_t> IndexWithin(int64_t index, const Dims& sizes, const Box& region) {
  int64_t within = 0;
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0; index /= sizes[d]) {
    const int64_t at = index % sizes[d] - region.offsets[d];
    if (at < 0 || at >= region.sizes[d]) return std::nullopt;
    within += at * stride;
    stride *= region.sizes[d];
  }
  return within;
}

}  // namespace

// Not frame buffers: most deltas are tiny, and a new huge page would be cleared whole.
Delta::Delta(int word_bytes, size_t most_gaps, size_t most_changes)
    : word_bytes_(word_bytes),
      gaps_(std::make_unique_for_overwrite<std::byte[]>(most_gaps)),
      steps_(std::make_unique_for_overwrite<std::byte[]>(most_changes * word_bytes)) {}

Delta Delta::Between(int word_bytes, Bytes before, Bytes after) {
  CHECK(before.size() == after.size() && after.size() <= kPieceBytes &&
        after.size() % word_bytes == 0);
  Delta delta(word_bytes, after.size() / word_bytes, after.size() / word_bytes);
  WithWord(word_bytes, [&]<typename Word>(Word) {
    std::byte* gaps = delta.gaps_.get();
    std::byte* const steps = delta.steps_.get();
    size_t changes = 0;
    size_t next = 0;  // The word after the last change.
    std::array<uint16_t, kComparedAtOnceBytes + 1> found;
    for (size_t at = 0; at < after.size(); at += kComparedAtOnceBytes) {
      const size_t count = FindChanges<Word>(
          &before[at], &after[at], std::min(kComparedAtOnceBytes, after.size() - at), found.data());
      for (const size_t in_block : std::span(found).first(count)) {
        const size_t i = at / sizeof(Word) + in_block;
        gaps = WriteGap(i - next, gaps);
        next = i + 1;
        const Word step = WordAt<Word>(after.data(), i) - WordAt<Word>(before.data(), i);
        SetWord<Word>(steps, changes++, step << 1 ^ -(step >> (8 * sizeof step - 1)));
      }
    }
    delta.gaps_bytes_ = gaps - delta.gaps_.get();
    delta.changes_ = changes;
  });
  return delta;
}

void Delta::ApplyTo(MutableBytes elements) const {
  WithWord(word_bytes_, [&]<typename Word>(Word) {
    std::byte* const words = elements.data();
    const std::byte* const steps = steps_.get();
    size_t i = 0;
    size_t change = 0;
    for (const std::byte gap : Bytes(gaps_.get(), gaps_bytes_)) {
      i += std::to_integer<size_t>(gap);
      if (gap == std::byte{kGapGoesOn}) continue;
      const Word step = WordAt<Word>(steps, change++);
      SetWord<Word>(words, i, WordAt<Word>(words, i) + (step >> 1 ^ -(step & 1)));
      ++i;
    }
  });
}

Delta Delta::Within(const Dims& sizes, int64_t element_bytes, const Box& region) const {
  CHECK(element_bytes % word_bytes_ == 0);
  const int64_t words = element_bytes / word_bytes_;
  Delta part(word_bytes_, changes_ + region.elements() * words / kGapGoesOn, changes_);
  std::byte* gaps = part.gaps_.get();
  int64_t i = 0;
  int64_t next = 0;  // In the region, the word after the last change.
  const std::byte* step = steps_.get();
  for (const std::byte gap : Bytes(gaps_.get(), gaps_bytes_)) {
    i += std::to_integer<int64_t>(gap);
    if (gap == std::byte{kGapGoesOn}) continue;
    if (const std::optional<int64_t> element = IndexWithin(i / words, sizes, region)) {
      const int64_t word = *element * words + i % words;
      gaps = WriteGap(word - std::exchange(next, word + 1), gaps);
      std::memcpy(part.steps_.get() + part.changes_++ * word_bytes_, step, word_bytes_);
    }
    step += word_bytes_;
    ++i;
  }
  part.gaps_bytes_ = gaps - part.gaps_.get();
  return part;
}

// The gaps, and each byte of the steps, have statistics of their own and so a frame of their own.
Bytes Delta::Encode(MutableBytes room) const {
  if (room.size() < (changes_ == 0 ? 1 : kDeltaHeaderBytes)) return {};
  room[0] = static_cast<std::byte>(word_bytes_);
  if (changes_ == 0) return room.first(1);
  size_t used = kDeltaHeaderBytes;
  const auto add_frame = [&](Bytes bytes) {
    const std::optional<size_t> length =
        Deflate(bytes, Redundancy::kFrequencies, room.subspan(used));
    used += length.value_or(0);
    return length.has_value();
  };
  if (!add_frame({gaps_.get(), gaps_bytes_})) return {};
  SetWord<uint32_t>(&room[1], 0, used - kDeltaHeaderBytes);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(changes_);
  const MutableBytes plane(buffer.get(), changes_);
  for (int byte = 0; byte < word_bytes_; ++byte) {
    WithWord(word_bytes_, [&, steps = steps_.get()]<typename Word>(Word) {
      for (size_t i = 0; i < plane.size(); ++i) {
        plane[i] = static_cast<std::byte>(WordAt<Word>(steps, i) >> 8 * byte);
      }
    });
    if (!add_frame(plane)) return {};
  }
  return room.first(used);
}

std::optional<Delta> Delta::Decode(Bytes encoded, size_t elements_bytes) {
  CHECK(elements_bytes <= kPieceBytes);
  const size_t word_bytes = encoded.empty() ? 0 : std::to_integer<size_t>(encoded[0]);
  if (!std::has_single_bit(word_bytes) || word_bytes > 8 || elements_bytes % word_bytes != 0) {
    return std::nullopt;
  }
  if (encoded.size() == 1) return Delta(static_cast<int>(word_bytes), 0, 0);
  if (encoded.size() < kDeltaHeaderBytes) return std::nullopt;
  const Bytes frames = encoded.subspan(kDeltaHeaderBytes);
  const size_t gaps_frame_bytes = WordAt<uint32_t>(&encoded[1], 0);
  if (gaps_frame_bytes > frames.size()) return std::nullopt;

  const size_t words = elements_bytes / word_bytes;
  Delta delta(static_cast<int>(word_bytes), words, 0);
  const std::optional<size_t> gaps_bytes =
      Inflate(frames.first(gaps_frame_bytes), {delta.gaps_.get(), words});
  if (!gaps_bytes) return std::nullopt;
  size_t passed = 0;
  size_t changes = 0;
  for (const std::byte gap : Bytes(delta.gaps_.get(), *gaps_bytes)) {
    passed += std::to_integer<size_t>(gap);
    changes += gap == std::byte{kGapGoesOn} ? 0 : 1;
  }
  delta.steps_ = std::make_unique_for_overwrite<std::byte[]>(changes * word_bytes);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(changes * word_bytes);
  const MutableBytes planes(buffer.get(), changes * word_bytes);
  if (passed + changes > words ||
      Inflate(frames.subspan(gaps_frame_bytes), planes) != planes.size()) {
    return std::nullopt;
  }
  WithWord(delta.word_bytes_, [planes, changes, steps = delta.steps_.get()]<typename Word>(Word) {
    for (size_t i = 0; i < changes; ++i) {
      Word step = 0;
      for (size_t byte = 0; byte < sizeof step; ++byte) {
        step |= static_cast<Word>(planes[byte * changes + i]) << 8 * byte;
      }
      SetWord(steps, i, step);
    }
  });
  delta.gaps_bytes_ = *gaps_bytes;
  delta.changes_ = changes;
  return delta;
}

Shortest Shortest::Of(const Delta& delta, Bytes elements, MutableBytes room) {
  const Bytes encoded = delta.Encode(room.first(elements.size()));
  // Compress leaves all but one byte of each word as it is, so it is seldom worth trying.
  const size_t unbeaten_bytes =
      std::max(elements.size() - elements.size() / delta.word_bytes(), elements.size() / 32);
  if (!encoded.empty() && encoded.size() <= unbeaten_bytes) return {Kind::kDelta, encoded};

  const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
  const Bytes compressed = Compress(delta.word_bytes(), elements, {buffer.get(), kPieceBytes});
  if (!compressed.empty() && (encoded.empty() || compressed.size() < encoded.size())) {
    CopyBytes(compressed, room.data());
    return {Kind::kCompressed, room.first(compressed.size())};
  }
  return encoded.empty() ? Shortest{Kind::kPlain, elements} : Shortest{Kind::kDelta, encoded};
}

}  // namespace shardkeep
