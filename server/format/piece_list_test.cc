#include "server/format/piece_list.h"

#include <gtest/gtest.h>

#include <random>

#include "shardkeep/v1/storage.pb.h"

namespace shardkeep::server {
namespace {

// Lists draw on the same few origins, as ranks do that reuse pieces of one base.
PieceList RandomList(std::mt19937& random, size_t size) {
  PieceList list;
  while (list.size() < size) {
    const PieceId id{{SaveId{1}, random() % 8}, static_cast<uint32_t>(random() % 1000)};
    list.Add({id, Digest::Of(AsBytes(std::to_string(random())))});
  }
  return list;
}

TEST(PieceListTest, GatheringIsLikeAddingEachPiece) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const std::array lists = {RandomList(random, 20), RandomList(random, 0), RandomList(random, 5)};
    std::vector<PieceList::Run> runs(random() % 10);
    PieceList expected;
    for (auto& [list, first, count] : runs) {
      list = random() % lists.size();
      first = random() % (lists[list].size() + 1);
      count = random() % (lists[list].size() - first + 1);
      for (const Piece& piece : lists[list].Range(first, first + count)) expected.Add(piece);
    }
    const std::array pointers = {lists.data(), &lists[1], &lists[2]};
    EXPECT_EQ(PieceList::Gather(pointers, runs).Encode({}), expected.Encode({})) << seed;
  }
}

TEST(PieceListTest, IsEncodedAsProtobufWouldAndComesBack) {
  for (const size_t size : {0, 1, 7, 8, 1000}) {
    std::mt19937 random(size);
    const PieceList list = RandomList(random, size);
    v1::PieceTable table;
    table.set_piece_bytes(64);
    const std::string encoded = list.Encode(table);
    ASSERT_TRUE(table.ParseFromString(encoded));
    EXPECT_EQ(table.SerializeAsString(), encoded);
    EXPECT_EQ(table.piece_bytes(), 64);

    const absl::StatusOr<PieceList> decoded = PieceList::Decode(table);
    ASSERT_TRUE(decoded.ok()) << decoded.status();
    ASSERT_EQ(decoded->size(), size);
    for (size_t i = 0; i < size; ++i) {
      EXPECT_EQ((*decoded)[i].id, list[i].id);
      EXPECT_EQ((*decoded)[i].digest, list[i].digest);
    }
  }
}

}  // namespace
}  // namespace shardkeep::server
