// The only file that includes nlohmann-json, which is slow to compile. Its own document types
// either sort members or take quadratic time, and both let the last of two equal keys win.
#include "client/formats/json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr size_t kMaxDepth = 64;

std::string Encode(const nlohmann::json& scalar) {
  return scalar.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

std::optional<std::string_view> FindDuplicateKey(const Json::Object& object) {
  std::vector<std::string_view> keys;
  keys.reserve(object.size());
  for (const auto& [key, value] : object) keys.emplace_back(key);
  std::ranges::sort(keys);
  const auto duplicate = std::ranges::adjacent_find(keys);
  return duplicate == keys.end() ? std::nullopt : std::optional(*duplicate);
}

}  // namespace

class Json::Builder final : public nlohmann::json::json_sax_t {
 public:
  absl::StatusOr<Json> Finish() && {
    RETURN_IF_ERROR(status_);
    return std::move(root_);
  }

  bool null() override { return Add({}); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override {
    return std::in_range<int64_t>(value) ? Add(value) : Add(static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }  // Not in JSON text.

  bool start_array(size_t /*size*/) override { return Open(Array()); }
  bool end_array() override { return Close(); }
  bool start_object(size_t /*size*/) override { return Open(Object()); }
  bool key(std::string& key) override {
    std::get<Object>(open_.back().value_).emplace_back(std::move(key), Json());
    return true;
  }
  bool end_object() override {
    const auto duplicate = FindDuplicateKey(*open_.back().object());
    return duplicate ? Fail(InvalidArgument("duplicate key {}", Quote(*duplicate))) : Close();
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    std::string_view why = error.what();
    why.remove_prefix(why.find(' ') + 1);  // "[json.exception.parse_error.101] "
    return Fail(InvalidArgument("not valid UTF-8 JSON: {}", Printable(Shorten(why, 300))));
  }

 private:
  bool Add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* array = std::get_if<Array>(&open_.back().value_)) {
      array->push_back(std::move(value));
    } else {
      std::get<Object>(open_.back().value_).back().second = std::move(value);
    }
    return true;
  }

  bool Open(Json container) {
    open_.push_back(std::move(container));
    return open_.size() <= kMaxDepth ||
           Fail(InvalidArgument("JSON is nested more than {} deep", kMaxDepth));
  }

  bool Close() {
    Json container = std::move(open_.back());
    open_.pop_back();
    return Add(std::move(container));
  }

  bool Fail(absl::Status status) {
    status_ = std::move(status);
    return false;
  }

  Json root_;
  std::vector<Json> open_;
  absl::Status status_;
};

absl::StatusOr<Json> Json::Parse(std::string_view text) {
  Builder builder;
  nlohmann::json::sax_parse(text, &builder);
  return std::move(builder).Finish();
}

std::vector<std::string> Json::Texts() const {
  std::vector<std::string> texts;
  for (size_t i = 0; array() != nullptr && i < array()->size(); ++i) {
    if (const std::string* item = (*array())[i].text()) texts.push_back(*item);
  }
  return texts;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json kNull;
  if (object() == nullptr) return kNull;
  const auto found = std::ranges::find(*object(), key, &Object::value_type::first);
  return found == object()->end() ? kNull : found->second;
}

std::string Json::Compact() const {
  std::string out;
  Write(std::nullopt, out);
  return out;
}

std::string Json::Indented() const {
  std::string out;
  Write(0, out);
  return out;
}

void Json::Write(std::optional<size_t> indent, std::string& out) const {
  const std::optional<size_t> inner = indent ? std::optional(*indent + 2) : std::nullopt;
  const auto write_each = [&](const auto& items, std::string_view brackets, auto write) {
    out += brackets.front();
    for (const auto& item : items) {
      if (&item != items.data()) out += ',';
      if (inner) out.append("\n").append(*inner, ' ');
      write(item);
    }
    if (indent && !items.empty()) out.append("\n").append(*indent, ' ');
    out += brackets.back();
  };

  if (array() != nullptr) {
    write_each(*array(), "[]", [&](const Json& item) { item.Write(inner, out); });
  } else if (object() != nullptr) {
    write_each(*object(), "{}", [&](const auto& member) {
      out.append(Encode(member.first)).append(indent ? ": " : ":");
      member.second.Write(inner, out);
    });
  } else if (text() != nullptr) {
    out += Encode(*text());
  } else if (integer() != nullptr) {
    out += std::to_string(*integer());
  } else if (const auto* number = std::get_if<double>(&value_)) {
    if (std::isfinite(*number)) {
      out += Encode(*number);
    } else {
      out += std::isnan(*number) ? R"("nan")" : fmt::format(R"("{}")", *number);
    }
  } else if (const auto* truth = std::get_if<bool>(&value_)) {
    out += *truth ? "true" : "false";
  } else {
    out += "null";
  }
}

}  // namespace shardkeep::internal
