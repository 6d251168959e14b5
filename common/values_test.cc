// The small values that are stored or sent: dtypes, names, digests and encoded pieces.
#include "common/codec.h"
#include "common/names.h"
#include "common/text.h"
#include "tests/support/boxes.h"

namespace shardkeep {
namespace {

using absl::StatusCode;

TEST(DType, NamesRoundTripAndAnUnknownOneIsAnError) {
  const int last = static_cast<int>(DType::kQuint2x4);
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
