#include "common/delta.h"

#include "common/limits.h"
#include "common/strided.h"
#include "tests/support/checks.h"

namespace shardkeep {
namespace {

struct Versions {
  int word_bytes;
  std::string before;
  std::string after;
};

// From no change to a change in nearly every word, with gaps of every length.
Versions RandomVersions(Random& random) {
  const int word_bytes = 1 << random.Between(0, 3);
  const int64_t words = random.OneIn(10) ? kPieceBytes / word_bytes : random.Between(1, 9000);
  std::string before(words * word_bytes, '\0');
  for (char& byte : before) byte = static_cast<char>(random.Next());
  std::string after = before;
  const int64_t longest_gap = int64_t{1} << random.Between(0, 14);
  for (auto at = random.Between(0, longest_gap); at < std::ssize(after);
       at += random.Between(1, longest_gap)) {
    after[at] = static_cast<char>(random.Next());
  }
  return {word_bytes, before, after};
}

std::string Encoded(const Versions& versions) {
  std::string room(kMaxFrameBytes, '\0');
  const Delta delta =
      Delta::Between(versions.word_bytes, AsBytes(versions.before), AsBytes(versions.after));
  return std::string(AsText(delta.Encode(AsMutableBytes(room))));
}

std::optional<std::string> Patched(std::string elements, Bytes encoded) {
  const std::optional<Delta> delta = Delta::Decode(encoded, elements.size());
  if (!delta) return std::nullopt;
  delta->ApplyTo(AsMutableBytes(elements));
  return elements;
}

TEST(Delta, RestoresEveryBit) {
  ForSeeds(200, [](Random& random) {
    const Versions versions = RandomVersions(random);
    const std::string encoded = Encoded(versions);
    if (encoded.empty()) return;  // Noise in every byte of a whole piece does not fit.
    EXPECT_TRUE(Patched(versions.before, AsBytes(encoded)) == versions.after);
  });
}

TEST(Delta, CountsGapsAroundTheLongestOneByte) {
  for (const size_t gap : {0, 254, 255, 256, 509, 510, 511}) {
    Versions versions{1, std::string(2 * gap + 2, 'a'), std::string(2 * gap + 2, 'a')};
    versions.after[gap] = versions.after.back() = 'b';
    EXPECT_EQ(Patched(versions.before, AsBytes(Encoded(versions))), versions.after);
    EXPECT_EQ(Patched(versions.before.substr(1), AsBytes(Encoded(versions))), std::nullopt);
  }
}

TEST(Delta, WithinARegionIsTheDeltaOfThatRegion) {
  ForSeeds(200, [](Random& random) {
    const Versions versions = RandomVersions(random);
    const int64_t element_bytes = versions.word_bytes * random.Between(1, 2);
    Dims sizes = {0, random.Between(1, 9), random.Between(1, 30)};
    sizes[0] = std::ssize(versions.before) / (element_bytes * sizes[1] * sizes[2]);
    if (sizes[0] == 0) return;
    Box region = Box::Whole(sizes);
    for (size_t d = 0; d < sizes.size(); ++d) {
      region.offsets[d] = random.Between(0, sizes[d] - 1);
      region.sizes[d] = random.Between(1, sizes[d] - region.offsets[d]);
    }
    const auto all = [&](const std::string& it) {
      return AsBytes(it).first(Box::Whole(sizes).elements() * element_bytes);
    };
    const auto part = [&](const std::string& it) {
      std::string elements(region.elements() * element_bytes, '\0');
      Strides(sizes, element_bytes).Gather(all(it).data(), region, AsMutableBytes(elements).data());
      return elements;
    };
    std::string patched = part(versions.before);
    Delta::Between(versions.word_bytes, all(versions.before), all(versions.after))
        .Within(sizes, element_bytes, region)
        .ApplyTo(AsMutableBytes(patched));
    EXPECT_TRUE(patched == part(versions.after));
  });
}

TEST(Delta, IsOneByteForNoChange) { EXPECT_EQ(Encoded({2, "abcd", "abcd"}), "\2"); }

TEST(Shortest, IsNoLongerThanCompressionAndGivesTheElements) {
  ForSeeds(100, [](Random& random) {
    Versions versions = RandomVersions(random);
    if (random.OneIn(2)) std::ranges::fill(versions.after, 'x');
    const Bytes after = AsBytes(versions.after);
    std::string room(after.size(), '\0');
    const size_t compressed_bytes =
        Compress(versions.word_bytes, after, AsMutableBytes(room)).size();
    const Shortest shortest =
        Shortest::Of(Delta::Between(versions.word_bytes, AsBytes(versions.before), after), after,
                     AsMutableBytes(room));
    EXPECT_LE(shortest.bytes.size(), compressed_bytes > 0 ? compressed_bytes : after.size());
    if (shortest.kind == Shortest::Kind::kDelta) {
      EXPECT_TRUE(Patched(versions.before, shortest.bytes) == versions.after);
      return;
    }
    PieceForm form{static_cast<uint32_t>(after.size()), Digest::Of(after)};
    if (shortest.kind == Shortest::Kind::kCompressed) form = form.CompressedTo(shortest.bytes);
    EXPECT_OK(DecodePiece(form, shortest.bytes, AsMutableBytes(versions.before)));
  });
}

}  // namespace
}  // namespace shardkeep
