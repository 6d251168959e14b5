#include "client/formats/export/quantized.h"

#include <gmock/gmock.h>

namespace shardkeep::internal {
namespace {

using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

constexpr DType kFloat = DType::kFloat32;
constexpr DType kFloat8 = DType::kFloat8E4m3fn;

std::vector<std::string> Found(const std::vector<std::pair<std::string, DType>>& tensors,
                               std::vector<StoredEntry> entries = {}) {
  for (const auto& [key, dtype] : tensors) entries.push_back({{.key = key, .dtype = dtype}});
  const absl::flat_hash_set<std::string_view> found = FindQuantized(entries);
  return {found.begin(), found.end()};
}

TEST(QuantizedTest, WeightAndScalesOfOneModuleStayButItsBiasDoesNot) {
  EXPECT_THAT(
      Found({{"a.l.weight", kFloat8},
             {"a.l.weight_scale_inv", kFloat},
             {"a.l.input_scale", kFloat},
             {"a.l.bias", kFloat},
             {"a.k_scale", kFloat},
             {"norm.scale", kFloat},
             {"logit_scale", kFloat}}),
      UnorderedElementsAre("a.l.weight", "a.l.weight_scale_inv", "a.l.input_scale", "a.k_scale"));
  EXPECT_THAT(Found({{"l.qweight", DType::kInt32}, {"l.scales", kFloat}, {"l.bias", kFloat}}),
              UnorderedElementsAre("l.qweight", "l.scales"));
}

TEST(QuantizedTest, WeightThatAScaleIsNamedAfterStaysWhateverItsDType) {
  EXPECT_THAT(Found({{"l.weight", DType::kBfloat16},
                     {"l.weight.absmax", kFloat},
                     {"l.weight.nested_quant_map", kFloat}}),
              UnorderedElementsAre("l.weight", "l.weight.absmax", "l.weight.nested_quant_map"));
  EXPECT_THAT(Found({{"w", kFloat}, {"w_scale", kFloat}, {"v", kFloat}}),
              UnorderedElementsAre("w", "w_scale"));
}

TEST(QuantizedTest, Float8WithoutAScaleIsJustANumber) {
  EXPECT_THAT(Found({{"attn.qkv.weight", kFloat8}, {"attn.norm.scale", kFloat8}}), IsEmpty());
  EXPECT_THAT(Found({{"l.steps", DType::kInt64}, {"l.layer_scale", kFloat}}), IsEmpty());
}

TEST(QuantizedTest, InnerTensorsOfASubclassStay) {
  const StoredEntry marker{{.key = "m.__tensor_subclass__", .kind = EntryKind::kValue}};
  EXPECT_THAT(Found({{"m.@0:4.table", kFloat}, {"mm.table", kFloat}}, {marker}),
              UnorderedElementsAre("m.@0:4.table"));
}

TEST(QuantizedTest, TiedTensorsShareTheirFate) {
  const StoredEntry head{{.key = "head.weight", .dtype = kFloat8, .tied_to = "embed.weight"}};
  EXPECT_THAT(Found({{"embed.weight", kFloat8}, {"head.scale", kFloat}}, {head}),
              UnorderedElementsAre("embed.weight", "head.weight", "head.scale"));
}

}  // namespace
}  // namespace shardkeep::internal
