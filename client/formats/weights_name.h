// The names that Hugging Face's libraries give to files of weights.
//
//   model.safetensors               diffusion_pytorch_model.fp16-00001-of-00002.safetensors
//   pytorch_model.bin.index.json    diffusion_pytorch_model.safetensors.index.fp16.json
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep::internal {

struct WeightsName {
  std::string stem = "model";
  // Such as "fp16" or "ema". Only a stem that ends in "model" can have one.
  std::string variant = {};
  // Of the weights, even in the name of their index.
  std::string extension = "safetensors";
  bool is_index = false;
  // One of several numbered files.
  bool is_shard = false;

  // Nothing unless the extension is one that only finished models have. So not for ".pt".
  static std::optional<WeightsName> Parse(std::string_view file_name);

  bool is_safetensors() const { return extension == "safetensors"; }
  // The stem without its framework: "model" for "pytorch_model" and "tf_model" alike.
  std::string Family() const;
  // Whether the two names differ only in format or in sharding.
  bool NamesSameWeights(const WeightsName& other) const;
  // The name under which a loader looks for these weights as safetensors.
  WeightsName AsSafetensors() const;

  // The names of these weights as one file, as numbered files, and of the index of those.
  std::string Single() const;
  std::string Shard(size_t index, size_t count) const;
  std::string ShardGlob() const;
  std::string Index() const;
};

// Whether a file, at any depth, has a name that weights might have.
bool LooksLikeWeights(const std::string& name);

}  // namespace shardkeep::internal
