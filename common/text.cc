#include "common/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/escaping.h"

namespace shardkeep {
namespace {

// The bytes of the character that `text` starts with, or 0 if those are not UTF-8 (RFC 3629).
size_t CharacterBytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const size_t length = std::countl_one(lead);
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t point = lead & (0x7f >> length);
  for (const unsigned char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    point = point << 6 | (byte & 0x3f);
  }
  constexpr std::array<char32_t, 3> kLeast = {0x80, 0x800, 0x10000};
  const bool is_surrogate = point >= 0xd800 && point <= 0xdfff;
  return point < kLeast.at(length - 2) || point > 0x10ffff || is_surrogate ? 0 : length;
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t length = CharacterBytes(text);
    const std::string_view character = text.substr(0, std::max<size_t>(length, 1));
    if (length == 0 || character < " " || (character >= "\x7f" && character < "\xc2\xa0")) {
      out += fmt::format("\\x{:02x}", static_cast<unsigned char>(character.back()));
    } else {
      out += character;
    }
    text.remove_prefix(character.size());
  }
  return out;
}

std::string Shorten(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  size_t end = max_bytes - 3;
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xc0) == 0x80) --end;
  return fmt::format("{}...", text.substr(0, end));
}

std::string Quote(std::string_view text) {
  return fmt::format("'{}'", Printable(Shorten(text, 200)));
}

std::string DescribeRanks(std::span<const int> ranks) {
  constexpr int kMaxRanges = 8;
  std::string out = ranks.size() == 1 ? "rank" : "ranks";
  size_t first = 0;
  for (int ranges = 0; first < ranks.size() && ranges < kMaxRanges; ++ranges) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;  // "1, 2" reads better than "1-2".
    out += fmt::format("{} {}", ranges == 0 ? "" : ",", ranks[first]);
    if (last > first) out += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  if (first < ranks.size()) out += fmt::format(" and {} more", ranks.size() - first);
  return out;
}

std::string HumanBytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1023.95; ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits.at(unit));
}

// Abseil's has one signature in Debian 12, and another in Debian 13.
std::string FromHex(std::string_view digits) {
  std::string bytes;
  for (size_t i = 0; i < digits.size(); i += 2) {
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(i, 2)), nullptr, 16));
  }
  return bytes;
}

std::string Hex(std::string_view bytes) {
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

}  // namespace shardkeep
