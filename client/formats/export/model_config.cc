#include "client/formats/export/model_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "common/cast.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr char kJsonSpace[] = " \t\r\n";

// A member of an object whose value is a string or null.
struct ConfigField {
  std::string_view name;
  // As it is written, with any quotes.
  std::string_view value;
  bool is_top = false;
};

// The string or the null that starts at `at`. Otherwise empty.
std::string_view TokenAt(std::string_view text, size_t at) {
  if (at >= text.size()) return "";
  if (text[at] != '"') return text.substr(at, text.substr(at).starts_with("null") ? 4 : 0);
  size_t end = at + 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return text.substr(at, end + 1 - at);
}

// Not by way of Json, which keeps no positions, and refuses the NaN that Python writes. Leaves out
// the settings of a quantizer, whose dtypes are not the weights'.
std::vector<ConfigField> ScanFields(std::string_view text) {
  std::vector<ConfigField> fields;
  std::vector<std::string_view> path;  // The names of the open objects.
  std::string_view name;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      name = TokenAt(text, at);
      at += name.size() - 1;
    } else if (text[at] == '{') {
      path.push_back(name);
    } else if (text[at] == '}' && !path.empty()) {
      path.pop_back();
    } else if (text[at] == ':' && std::ranges::count(path, R"("quantization_config")") == 0) {
      const std::string_view value = TokenAt(text, text.find_first_not_of(kJsonSpace, at + 1));
      if (!value.empty()) fields.push_back({name, value, path.size() == 1});
    }
  }
  return fields;
}

bool IsDTypeField(const ConfigField& field) {
  return field.name == R"("dtype")" || field.name == R"("torch_dtype")";
}

std::optional<DType> StatedDType(std::string_view value) {
  if (value.size() < 2 || !value.ends_with('"')) return std::nullopt;
  std::string_view name = value.substr(1, value.size() - 2);
  if (name.starts_with("torch.")) name.remove_prefix(6);
  const absl::StatusOr<DType> dtype = ParseCastTarget(name);
  return dtype.ok() ? std::optional(*dtype) : std::nullopt;
}

// Of the dtypes that a model can compute in.
std::map<DType, int64_t> CountElements(std::span<const Selected> entries) {
  std::map<DType, int64_t> elements;
  for (const Selected& selected : entries) {
    if (selected.is_quantized || !IsCastable(selected.dtype) || ElementBytes(selected.dtype) < 2) {
      continue;
    }
    elements[selected.dtype] += Box::Whole(selected.stored->entry.shape).elements();
  }
  return elements;
}

}  // namespace

std::string WithRealDType(std::string config, std::span<const Selected> entries,
                          const ConfigOptions& options) {
  const std::map<DType, int64_t> elements = CountElements(entries);
  if (elements.empty()) return config;
  const DType real =
      std::ranges::max_element(elements, {}, [](const auto& item) { return item.second; })->first;
  const std::string stated = fmt::format(R"("{}")", DTypeName(real));

  const std::vector<ConfigField> fields = ScanFields(config);
  const bool add = options.add_if_absent && std::ranges::none_of(fields, [](const auto& field) {
                     return field.is_top && IsDTypeField(field);
                   });
  std::string result;
  size_t copied = 0;
  const auto replace = [&](std::string_view old, std::string_view text) {
    const auto at = static_cast<size_t>(old.data() - config.data());
    result.append(config, copied, at - copied).append(text);
    copied = at + old.size();
  };
  for (const ConfigField& field : fields) {
    if (add && field.is_top && field.name == R"("model_type")") {
      replace(field.value, fmt::format(R"({}, "dtype": {})", field.value, stated));
    }
    if (!IsDTypeField(field)) continue;
    const std::optional<DType> dtype = StatedDType(field.value);
    const bool speaks_for_all = field.is_top && options.is_only_model;
    const bool is_wrong = dtype ? (speaks_for_all ? *dtype != real : !elements.contains(*dtype))
                                : field.is_top && field.value == "null" && options.add_if_absent;
    if (is_wrong) replace(field.value, stated);
  }
  return result.append(config, copied);
}

std::string CorrectionNote(const std::string& name) {
  return fmt::format("corrected the dtype in {} to that of the weights", Quote(name));
}

}  // namespace shardkeep::internal
