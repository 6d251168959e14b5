// JSON documents that keep their members in order and refuse duplicate keys.
#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep::internal {

class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  // NOLINTBEGIN(google-explicit-constructor): documents are written as nested braces.
  Json() = default;
  Json(bool value) : value_(value) {}
  Json(std::integral auto value) : value_(static_cast<int64_t>(value)) {}
  Json(double value) : value_(value) {}
  Json(const char* value) : value_(std::string(value)) {}
  Json(std::string_view value) : value_(std::string(value)) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(Array value) : value_(std::move(value)) {}
  Json(Object value) : value_(std::move(value)) {}
  Json(const std::map<std::string, std::string>& map) : value_(Object(map.begin(), map.end())) {}
  template <typename T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  // NOLINTEND(google-explicit-constructor)

  static Json ArrayOf(const auto& items) { return Array(items.begin(), items.end()); }
  static Json ArrayOf(const auto& items, auto to_json) {
    Array array;
    for (const auto& item : items) array.push_back(to_json(item));
    return array;
  }

  // UTF-8, with or without a byte order mark. An integer past 63 bits becomes a double.
  static absl::StatusOr<Json> Parse(std::string_view text);

  // Only ASCII comes out, so the text is safe on a terminal. NaN and the infinities, which JSON
  // lacks, become the strings "nan", "inf" and "-inf".
  std::string Compact() const;
  std::string Indented() const;

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  // Each is null if the value is of another type.
  const int64_t* integer() const { return std::get_if<int64_t>(&value_); }
  const std::string* text() const { return std::get_if<std::string>(&value_); }
  const Array* array() const { return std::get_if<Array>(&value_); }
  const Object* object() const { return std::get_if<Object>(&value_); }

  // The strings in an array. Empty for any other value.
  std::vector<std::string> Texts() const;

  // A null value if there is no such member. Takes linear time.
  const Json& operator[](std::string_view key) const;

 private:
  class Builder;
  void Write(std::optional<size_t> indent, std::string& out) const;

  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value_;
};

}  // namespace shardkeep::internal
