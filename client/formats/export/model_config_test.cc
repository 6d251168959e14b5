#include "client/formats/export/model_config.h"

#include <gmock/gmock.h>

namespace shardkeep::internal {
namespace {

// For a model that is mostly bfloat16, with a little float32 and large float16 scales.
std::string Corrected(const std::string& config, const ConfigOptions& options = {}) {
  const StoredEntry small{{.shape = {1}}};
  const StoredEntry large{{.shape = {10}}};
  const StoredEntry largest{{.shape = {100}}};
  const std::vector<Selected> entries = {{&small, "norm", DType::kFloat32},
                                         {&large, "w", DType::kBfloat16},
                                         {&largest, "scales", DType::kFloat16, "", true}};
  return WithRealDType(config, entries, options);
}

TEST(ModelConfigTest, TopStatesTheMainDTypeAndAPartAnyThatThereIs) {
  EXPECT_EQ(
      Corrected(R"({"a": {"dtype": "float32"}, "b": {"dtype": "float16"}, "dtype":"float32"})"),
      R"({"a": {"dtype": "float32"}, "b": {"dtype": "bfloat16"}, "dtype":"bfloat16"})");
  EXPECT_EQ(Corrected(R"({"limit": NaN, "torch_dtype": "torch.float16"})"),
            R"({"limit": NaN, "torch_dtype": "bfloat16"})");
}

TEST(ModelConfigTest, AllElseStaysToTheByte) {
  for (const char* config : {R"({"quantization_config": {"a": {"dtype": "float16"}}})",
                             R"({"note": "\"dtype\": \"float16\"", "router_dtype": "float16"})",
                             R"({"dtype": "auto", "model_type": "t5"})", R"({"dtype": "float16)",
                             R"(}} "\)", R"({"dtype":)", ""}) {
    EXPECT_EQ(Corrected(config), config);
  }
  EXPECT_EQ(Corrected(R"({"dtype": "float32"})", {.is_only_model = false}),
            R"({"dtype": "float32"})");
}

TEST(ModelConfigTest, OnlyTransformersGetsAFieldAdded) {
  const ConfigOptions add{.add_if_absent = true};
  EXPECT_EQ(Corrected(R"({"a": {"model_type": "x"}, "model_type": "t5"})", add),
            R"({"a": {"model_type": "x"}, "model_type": "t5", "dtype": "bfloat16"})");
  EXPECT_EQ(Corrected(R"({"model_type": "t5", "dtype": null})", add),
            R"({"model_type": "t5", "dtype": "bfloat16"})");
  EXPECT_EQ(Corrected(R"({"_class_name": "UNet"})", add), R"({"_class_name": "UNet"})");
}

}  // namespace
}  // namespace shardkeep::internal
