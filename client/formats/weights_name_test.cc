#include "client/formats/weights_name.h"

#include <gmock/gmock.h>

#include "client/formats/paths.h"

namespace shardkeep::internal {
namespace {

WeightsName Named(std::string_view file_name) {
  const std::optional<WeightsName> name = WeightsName::Parse(file_name);
  EXPECT_TRUE(name.has_value()) << file_name;
  return name.value_or(WeightsName());
}

TEST(WeightsNameTest, EveryFormOfAVariantNamesTheSameWeights) {
  const WeightsName single = Named("diffusion_pytorch_model.fp16.safetensors");
  for (const char* form : {"diffusion_pytorch_model.fp16.bin",
                           "diffusion_pytorch_model.fp16-00001-of-00002.safetensors",
                           "diffusion_pytorch_model-00001-of-00002.fp16.safetensors",
                           "diffusion_pytorch_model.safetensors.index.fp16.json",
                           "diffusion_pytorch_model.safetensors.fp16.index.json"}) {
    EXPECT_TRUE(Named(form).NamesSameWeights(single)) << form;
  }
  EXPECT_FALSE(Named("diffusion_pytorch_model.safetensors").NamesSameWeights(single));
}

TEST(WeightsNameTest, SpellsTheNamesThatItReads) {
  const WeightsName name = Named("pytorch_model.bin.index.ema.json").AsSafetensors();
  EXPECT_EQ(name.Single(), "model.ema.safetensors");
  EXPECT_EQ(name.Index(), "model.safetensors.index.ema.json");
  EXPECT_EQ(name.Shard(0, 2), "model.ema-00001-of-00002.safetensors");
  EXPECT_TRUE(MatchesGlob(name.ShardGlob(), name.Shard(0, 2)));
  EXPECT_FALSE(MatchesGlob(WeightsName().ShardGlob(), "model-00001-of-00002.fp16.safetensors"));
}

TEST(WeightsNameTest, OtherModelsAndVersionsAreNotCopies) {
  EXPECT_TRUE(Named("tf_model.h5").NamesSameWeights({}));
  EXPECT_FALSE(Named("model_1.safetensors").NamesSameWeights({}));
  EXPECT_FALSE(Named("pytorch_model_fsdp.bin").NamesSameWeights({}));
  EXPECT_EQ(Named("llama-3.1.safetensors").stem, "llama-3.1");
}

TEST(WeightsNameTest, OneOfOneIsNoShard) {
  EXPECT_FALSE(Named("model-00001-of-00001.safetensors").is_shard);
  EXPECT_TRUE(Named("model-00001-of-000010.safetensors").is_shard);
  EXPECT_EQ(Named("best-of-n.safetensors").stem, "best-of-n");
}

TEST(WeightsNameTest, OtherFilesHaveNone) {
  for (const char* other : {"config.json", "model_index.json", "model.pt", "bin", "bin.index.json",
                            "._model.safetensors", "model.safetensors.sha256", "json", ""}) {
    EXPECT_FALSE(WeightsName::Parse(other).has_value()) << other;
  }
}

}  // namespace
}  // namespace shardkeep::internal
