#include "client/formats/export/quantized.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace shardkeep::internal {
namespace {

using KeySet = absl::flat_hash_set<std::string_view>;

constexpr auto kScaleWords = std::to_array<std::string_view>(
    {"scale", "scales", "zero", "zeros", "qzeros", "biases", "offset", "absmax", "amax", "scb",
     "quant", "qmap", "codebook", "codebooks"});

// All before the last name, which is empty at the top.
std::string_view ModuleOf(std::string_view key) {
  const size_t dot = key.rfind('.');
  return key.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool IsNamedAsScale(std::string_view key) {
  const std::string name = absl::AsciiStrToLower(std::string(key.substr(key.rfind('.') + 1)));
  // Transformer Engine keeps its scales there.
  if (name == "_extra_state") return true;
  const std::vector<std::string> words = absl::StrSplit(name, absl::ByAnyChar("_0123456789"));
  return std::ranges::find_first_of(words, kScaleWords) != words.end();
}

// Whether quantized numbers come in this dtype, one to an element or packed.
bool IsNarrow(DType dtype) {
  if (dtype == DType::kBool) return false;
  return ElementBytes(dtype) == 1 || dtype == DType::kInt16 || dtype == DType::kUint16 ||
         dtype == DType::kInt32 || dtype == DType::kUint32;
}

bool IsBelowAny(std::string_view key, const KeySet& modules) {
  while (!modules.empty() && !(key = ModuleOf(key)).empty()) {
    if (modules.contains(key)) return true;
  }
  return false;
}

// What the names and dtypes of a state say.
struct Clues {
  KeySet tensors;
  KeySet scales;
  KeySet subclasses;
  // Modules that hold a narrow tensor, at any depth unless they are the top.
  KeySet narrow_modules;

  explicit Clues(std::span<const StoredEntry> entries) {
    for (const StoredEntry& stored : entries) {
      const Entry& entry = stored.entry;
      if (entry.kind == EntryKind::kFile) continue;
      if (entry.kind == EntryKind::kTensor) tensors.insert(entry.key);
      if (entry.key.ends_with(kSubclassSuffix)) {
        subclasses.insert(ModuleOf(entry.key));
      } else if (IsNamedAsScale(entry.key)) {
        scales.insert(entry.key);
      } else if (entry.kind == EntryKind::kTensor && IsNarrow(entry.dtype)) {
        std::string_view module = ModuleOf(entry.key);
        while (narrow_modules.insert(module).second && !ModuleOf(module).empty()) {
          module = ModuleOf(module);
        }
      }
    }
  }

  // The tensor that a scale is named after, as in "w_scale_inv" and "w.absmax", whatever its dtype.
  std::string_view OwnerOf(std::string_view scale) const {
    for (const std::string_view owner : {scale.substr(0, scale.rfind("_scale")), ModuleOf(scale)}) {
      if (owner != scale && tensors.contains(owner)) return owner;
    }
    return "";
  }
};

}  // namespace

KeySet FindQuantized(std::span<const StoredEntry> entries) {
  const Clues clues(entries);
  KeySet found;
  KeySet scaled_modules;
  for (const std::string_view scale : clues.scales) {
    const std::string_view owner = clues.OwnerOf(scale);
    if (owner.empty() && !clues.narrow_modules.contains(ModuleOf(scale))) continue;
    if (clues.tensors.contains(scale)) found.insert(scale);
    if (!owner.empty()) found.insert(owner);
    scaled_modules.insert(ModuleOf(scale));
  }
  for (const StoredEntry& stored : entries) {
    const Entry& entry = stored.entry;
    if (entry.kind != EntryKind::kTensor) continue;
    const bool is_scaled = IsNarrow(entry.dtype) && (scaled_modules.contains(ModuleOf(entry.key)) ||
                                                     IsBelowAny(entry.key, scaled_modules));
    if (is_scaled || IsBelowAny(entry.key, clues.subclasses)) found.insert(entry.key);
    if (found.contains(entry.key) && !entry.tied_to.empty()) found.insert(entry.tied_to);
  }
  for (const StoredEntry& stored : entries) {
    if (found.contains(stored.entry.tied_to)) found.insert(stored.entry.key);
  }
  return found;
}

}  // namespace shardkeep::internal
