#include "client/web/http.h"
#include "client/web/hub.h"
#include "client/web/slice_cursor.h"
#include "tests/support/checks.h"

namespace shardkeep::internal::web {
namespace {

TEST(Ranges, AreCutToTheFile) {
  EXPECT_EQ(ParseRange("bytes=0-0", 10), (ByteRange{0, 1}));
  EXPECT_EQ(ParseRange("bytes=3-", 10), (ByteRange{3, 7}));
  EXPECT_EQ(ParseRange("bytes=3-99999999999999999999999", 10), (ByteRange{3, 7}));
  EXPECT_EQ(ParseRange("bytes=-4", 10), (ByteRange{6, 4}));
  EXPECT_EQ(ParseRange("bytes=-40", 10), (ByteRange{0, 10}));
  for (const char* outside : {"bytes=10-", "bytes=99999999999999999999999-", "bytes=-0"}) {
    EXPECT_EQ(ParseRange(outside, 10), (ByteRange{10, 0})) << outside;
  }
}

TEST(Ranges, ThatAreMalformedOrSeveralMeanTheWholeFile) {
  for (const char* header : {"", "bytes=", "bytes=-", "bytes=5-4", "bytes=a-", "bytes=1-2,4-5",
                             "bytes=--1", "bytes=+1-2", "items=0-1", "-bytes="}) {
    EXPECT_EQ(ParseRange(header, 10), std::nullopt) << header;
  }
}

TEST(Repositories, SpellOnlyWhatHubClientsAccept) {
  EXPECT_EQ(RepositoryOfRun("llama"), "llama");
  EXPECT_EQ(RepositoryOfRun("a__b/c__d"), "a__b/c__d");
  EXPECT_EQ(RepositoryOfRun("team/llama/sft/v1.2"), "team/llama__sft__v1.2");
  for (const char* run : {"team/lr=1", "a b", "team/a--b", "team/a_/b", "team/a__b/c", "a/b.git"}) {
    EXPECT_EQ(RepositoryOfRun(run), std::nullopt) << run;
  }
}

// For each byte of `slices`, its entry and its place in that entry's row-major bytes.
std::vector<std::pair<const StoredEntry*, int64_t>> Places(std::span<const Slice> slices) {
  std::vector<std::pair<const StoredEntry*, int64_t>> places;
  for (const Slice& slice : slices) {
    const int64_t width = ElementBytes(slice.dtype);
    for (int64_t byte = 0; byte < slice.bytes(); ++byte) {
      int64_t rest = byte / width;
      int64_t place = byte % width;
      int64_t stride = width;
      for (size_t dim = slice.box.ndim(); dim-- > 0; rest /= slice.box.sizes[dim]) {
        place += (slice.box.offsets[dim] + rest % slice.box.sizes[dim]) * stride;
        stride *= slice.stored->entry.shape[dim];
      }
      places.emplace_back(slice.stored, place);
    }
  }
  return places;
}

TEST(SliceCursor, GivesEveryByteFromAnyOffsetInOrder) {
  ForSeeds(300, [](Random& random) {
    std::vector<StoredEntry> entries(random.Between(1, 5));
    std::vector<Slice> slices;
    for (StoredEntry& stored : entries) {
      Box box;
      for (int64_t dims = random.Between(0, 3); dims > 0; --dims) {
        box.offsets.push_back(random.Between(0, 2));
        box.sizes.push_back(random.Between(0, 6));
        stored.entry.shape.push_back(box.end(box.ndim() - 1) + random.Between(0, 1));
      }
      slices.push_back({&stored, box, random.OneIn(2) ? DType::kUint8 : DType::kFloat32});
    }
    const auto all = Places(slices);
    const int64_t offset = random.Between(0, std::ssize(all));
    const int64_t step_bytes = random.Between(4, 40);

    SliceCursor cursor(slices, offset, step_bytes);
    ASSERT_LT(cursor.lead_bytes(), step_bytes);
    std::vector<Slice> walked;
    for (;;) {
      const int64_t max_bytes = random.Between(1, 120);
      const std::vector<Slice> next = cursor.Next(max_bytes);
      if (next.empty()) break;
      EXPECT_LE(BytesOf(next), std::max(max_bytes, step_bytes));
      walked.insert(walked.end(), next.begin(), next.end());
    }
    EXPECT_EQ(Places(walked), decltype(all)(all.begin() + offset - cursor.lead_bytes(), all.end()));
  });
}

}  // namespace
}  // namespace shardkeep::internal::web
