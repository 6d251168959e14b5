#include "client/formats/json.h"

#include <gmock/gmock.h>

#include <limits>

#include "common/status.h"

namespace shardkeep::internal {
namespace {

using ::testing::HasSubstr;

std::string ErrorOf(std::string_view text) {
  return std::string(Message(Json::Parse(text).status()));
}

TEST(JsonTest, KeepsMembersInOrder) {
  const std::string text = R"({"z":[1,-2,2.5,true,null,[]],"a":{"k":"v"},"m":{}})";
  EXPECT_EQ(Json::Parse(text)->Compact(), text);
  EXPECT_EQ(Json::Parse(Json::Parse(text)->Indented())->Compact(), text);
}

TEST(JsonTest, RefusesDuplicateKeysHoweverSpelled) {
  EXPECT_EQ(ErrorOf(R"({"x":{"a":1,"b":2,"\u0061":3}})"), "duplicate key 'a'");
}

TEST(JsonTest, RefusesDeepNestingAndTrailingText) {
  EXPECT_THAT(ErrorOf(std::string(1'000'000, '[')), HasSubstr("nested"));
  EXPECT_THAT(ErrorOf("{} x"), HasSubstr("not valid"));
}

TEST(JsonTest, HugeIntegerDoesNotWrap) {
  EXPECT_EQ(*Json::Parse("9223372036854775807")->integer(), std::numeric_limits<int64_t>::max());
  EXPECT_EQ(Json::Parse("9223372036854775808")->integer(), nullptr);
}

TEST(JsonTest, WritesOnlyValidAscii) {
  EXPECT_EQ(Json("\x1b\u009b\u00e9\xff").Compact(), R"("\u001b\u009b\u00e9\ufffd")");
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  EXPECT_EQ(Json(Json::Array{-kInfinity, -std::numeric_limits<double>::quiet_NaN()}).Compact(),
            R"(["-inf","nan"])");
}

}  // namespace
}  // namespace shardkeep::internal
