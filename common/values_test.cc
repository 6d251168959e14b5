// The small values that are stored or sent: dtypes, names, digests and encoded pieces.
#include "common/codec.h"
#include "common/names.h"
#include "common/text.h"
#include "tests/support/boxes.h"

namespace shardkeep {
namespace {

using absl::StatusCode;

TEST(DType, NamesRoundTripAndAnUnknownOneIsAnError) {
  const int last = static_cast<int>(DType::kBcomplex32);
  for (int number = 1; number <= last; ++number) {
    const DType dtype = Must(DTypeFromNumber(number));
    EXPECT_EQ(Must(DTypeFromName(DTypeName(dtype))), dtype);
  }
  EXPECT_THAT(DTypeFromNumber(0), Fails(StatusCode::kInvalidArgument, "0"));
  EXPECT_THAT(DTypeFromNumber(last + 1), Fails(StatusCode::kInvalidArgument, ""));
  EXPECT_THAT(DTypeFromName("float24"), Fails(StatusCode::kInvalidArgument, "float24"));
}

TEST(Names, SplitIntoProjectRunAndStep) {
  const CheckpointName name = Must(CheckpointName::Parse("team/llama 3/step-0900"));
  EXPECT_EQ(name.project(), "team");
  EXPECT_EQ(name.run(), "team/llama 3");
  EXPECT_EQ(name.DefaultStep(), 900);
  EXPECT_EQ(Must(CheckpointName::Parse("run/final")).DefaultStep(), std::nullopt);
  EXPECT_EQ(Must(CheckpointName::Parse("run/99999999999999999999")).DefaultStep(), std::nullopt);
}

TEST(Names, ThatCouldMisleadAreRefused) {
  for (const char* name : {"", "run", "/a", "run/", "a//b", "a/../b", "a/b ", "a/b\n", "a/\xff"}) {
    EXPECT_THAT(CheckpointName::Parse(name), Fails(StatusCode::kInvalidArgument, "")) << name;
  }
  EXPECT_THAT(CheckpointName::ParseExact("run/latest"),
              Fails(StatusCode::kInvalidArgument, "reserved"));
}

TEST(Digest, IsTaggedCanonicalXxh3) {
  EXPECT_EQ(Hex(Digest::Of({}).encoded()), "0199aa06d3014798d86001c324468d497f");
  Random random(1);
  const std::string bytes = RandomBytes(random, 100'000);
  Hasher hasher;
  hasher.Add(AsBytes(bytes).first(777));
  hasher.Add(AsBytes(bytes).subspan(777));
  EXPECT_EQ(hasher.Finish(), Digest::Of(AsBytes(bytes)));
}

bool Decodes(const std::string& stored, const std::string& elements) {
  const PieceForm form{static_cast<uint32_t>(stored.size()), Digest::Of(AsBytes(elements)),
                       Codec::kSplitZstd, static_cast<uint32_t>(elements.size())};
  std::string decoded(elements.size(), '\0');
  return DecodePiece(form, AsBytes(stored), AsMutableBytes(decoded)).ok() && decoded == elements;
}

TEST(Codec, RestoresEveryBitOrReportsDamage) {
  ForSeeds(100, [](Random& random) {
    const int word_bytes = 1 << random.Between(0, 3);
    std::string elements = RandomBytes(random, word_bytes * random.Between(1000, 5000));
    for (size_t top = word_bytes - 1; top < elements.size(); top += word_bytes)
      elements[top] &= '\x81';
    std::string stored(elements.size(), '\0');
    stored.resize(Compress(word_bytes, AsBytes(elements), AsMutableBytes(stored)).size());
    ASSERT_FALSE(stored.empty());
    const PieceForm form{static_cast<uint32_t>(stored.size()), Digest::Of(AsBytes(elements)),
                         Codec::kSplitZstd, static_cast<uint32_t>(elements.size())};
    std::string decoded(elements.size(), '\0');
    ASSERT_OK(DecodePiece(form, AsBytes(stored), AsMutableBytes(decoded)));
    EXPECT_EQ(decoded, elements);
    stored[random.OneIn(5) ? 0 : random.Next() % stored.size()] ^=
        static_cast<char>(1 << random.Between(0, 7));
    const absl::Status status = DecodePiece(form, AsBytes(stored), AsMutableBytes(decoded));
    EXPECT_TRUE(status.ok() ? decoded == elements : absl::IsDataLoss(status));
  });
}

TEST(Codec, PairsExponentsThatLieCloseAndKeepsTheOutliers) {
  ForSeeds(12, [](Random& random) {
    const int word_bytes = 1 << random.Between(1, 2);
    std::string elements = RandomBytes(random, word_bytes * random.Between(1 << 18, 1 << 19));
    // The top byte has all but one bit of the exponent, so these span 16 exponents.
    const int64_t base = random.Between(0, 120);
    for (size_t top = word_bytes - 1; top < elements.size(); top += word_bytes) {
      if (random.OneIn(2000)) continue;
      elements[top] = static_cast<char>((elements[top] & 0x80) | (base + (elements[top] & 7)));
    }
    std::string stored(elements.size(), '\0');
    stored.resize(Compress(word_bytes, AsBytes(elements), AsMutableBytes(stored)).size());
    ASSERT_FALSE(stored.empty());
    EXPECT_EQ(stored[0], 16 + word_bytes);
    EXPECT_EQ(WordBytes(AsBytes(stored)), word_bytes);
    EXPECT_TRUE(Decodes(stored, elements));
  });
}

TEST(Codec, ReadsPairedExponentsAsTheFormatDescribesThem) {
  using std::string_literals::operator""s;
  const std::string frame =
      "\x28\xb5\x2f\xfd\x20\x03\x19\0\0"s  // One raw block of three bytes.
      "\x0f\x10\x7e";
  // 1.0, -2.0 and 0.5 in bf16, whose exponents are 0x7f, 0x80 and 0x7e, with a base of 0x70.
  EXPECT_TRUE(Decodes("\x12\0\x01\0\x70"s + frame, "\x80\x3f\0\xc0\0\x3f"s));
}

TEST(Codec, LeavesNoiseAlone) {
  Random random(1);
  std::string room(1 << 16, '\0');
  for (const int word_bytes : {1, 2, 4, 8}) {
    EXPECT_TRUE(
        Compress(word_bytes, AsBytes(RandomBytes(random, room.size())), AsMutableBytes(room))
            .empty());
  }
}

}  // namespace
}  // namespace shardkeep
