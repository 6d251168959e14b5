#include "client/formats/weights_name.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {
namespace {

constexpr auto kWeightsExtensions =
    std::to_array<std::string_view>({"safetensors", "bin", "h5", "keras", "msgpack", "ot", "onnx",
                                     "onnx_data", "gguf", "tflite", "mlmodel"});

// Removes such text as "-00002-of-00005" from `name`, and returns the count in it.
std::string TakeShardCount(std::string& name) {
  const size_t of = name.rfind("-of-");
  if (of == std::string::npos || of == 0) return "";
  const size_t begin = name.find_last_not_of(kDigits, of - 1);
  const size_t end = std::min(name.find_first_not_of(kDigits, of + 4), name.size());
  if (begin == std::string::npos || name[begin] != '-' || begin + 1 == of) return "";
  std::string count = name.substr(of + 4, end - of - 4);
  if (!count.empty()) name.erase(begin, end - begin);
  return count;
}

std::string Dotted(const std::string& variant) { return variant.empty() ? "" : "." + variant; }

}  // namespace

std::optional<WeightsName> WeightsName::Parse(std::string_view file_name) {
  if (file_name.starts_with('.')) return std::nullopt;  // Such as the "._" files of macOS.
  WeightsName name;
  std::string text(file_name);
  const std::string count = TakeShardCount(text);
  name.is_shard =
      !count.empty() && count.substr(std::min(count.find_first_not_of('0'), count.size())) != "1";

  std::vector<std::string> words = absl::StrSplit(text, '.');
  if (words.back() == "json") {
    words.pop_back();
    name.is_index = std::erase(words, "index") == 1;
    if (!name.is_index) return std::nullopt;
  }
  const auto extension = std::find_first_of(words.rbegin(), words.rend(),
                                            kWeightsExtensions.begin(), kWeightsExtensions.end());
  if (words.size() < 2 || extension == words.rend()) return std::nullopt;
  if (extension != words.rbegin() && !name.is_index) return std::nullopt;
  name.extension = *extension;
  words.erase(std::prev(extension.base()));

  const auto stem_end = words.front().ends_with("model") ? words.begin() + 1 : words.end();
  name.stem = absl::StrJoin(words.begin(), stem_end, ".");
  name.variant = absl::StrJoin(stem_end, words.end(), ".");
  return name;
}

bool LooksLikeWeights(const std::string& name) {
  const Path extension = Path(name).extension();
  return WeightsName::Parse(Path(name).filename().native()) || extension == ".pt" ||
         extension == ".pth" || extension == ".ckpt" || extension == ".npz";
}

std::string WeightsName::Family() const {
  if (stem == "diffusion_flax_model") return "diffusion_pytorch_model";
  for (const std::string framework : {"pytorch_", "tf_", "flax_", "rust_"}) {
    if (stem.starts_with(framework + "model")) return stem.substr(framework.size());
  }
  return stem;
}

bool WeightsName::NamesSameWeights(const WeightsName& other) const {
  return variant == other.variant && Family() == other.Family();
}

WeightsName WeightsName::AsSafetensors() const {
  return {.stem = is_safetensors() ? stem : Family(), .variant = variant};
}

std::string WeightsName::Single() const {
  return fmt::format("{}{}.{}", stem, Dotted(variant), extension);
}

std::string WeightsName::Shard(size_t index, size_t count) const {
  return fmt::format("{}{}-{:05}-of-{:05}.{}", stem, Dotted(variant), index + 1, count, extension);
}

std::string WeightsName::ShardGlob() const {
  // A star for the count would also match a variant that follows it.
  return fmt::format("{}-*-of-[0-9][0-9][0-9][0-9][0-9].{}", EscapeGlob(stem + Dotted(variant)),
                     extension);
}

std::string WeightsName::Index() const {
  return fmt::format("{}.{}.index{}.json", stem, extension, Dotted(variant));
}

}  // namespace shardkeep::internal
