#include "server/storage/blob_names.h"

#include <charconv>

#include "common/digest.h"
#include "common/text.h"

namespace shardkeep::server {
namespace {

constexpr size_t kTagDigits = 32;

// The number in `digits` characters of `name`. Callers check it by making the name again.
uint64_t NumberAt(std::string_view name, size_t start, size_t digits, int base) {
  const std::string_view text = name.substr(std::min(start, name.size()), digits);
  uint64_t number = 0;
  std::from_chars(text.begin(), text.end(), number, base);
  return number;
}

std::string TaggedPackName(std::string_view tag, PackId id) {
  return fmt::format("{}/{}-{}", kPackFolder, tag, Hex(id.Encode()));
}

}  // namespace

std::string PackName(std::string_view project, PackId id) {
  return TaggedPackName(Hex(Sha256(project)).substr(0, kTagDigits), id);
}

std::string ManifestName(ManifestId id) {
  return fmt::format("{}/{:016x}", kManifestFolder, Number(id));
}

std::string NumberedName(std::string_view folder, uint64_t number) {
  return fmt::format("{}/{:020}", folder, number);
}

std::optional<PackId> ParsePackName(std::string_view name) {
  const size_t tag = kPackFolder.size() + 1;
  const size_t start = tag + kTagDigits + 1;
  if (name.size() < start) return std::nullopt;
  const PackId id{SaveId{NumberAt(name, start, 16, 16)}, NumberAt(name, start + 16, 16, 16)};
  if (name != TaggedPackName(name.substr(tag, kTagDigits), id)) return std::nullopt;
  return id;
}

std::optional<ManifestId> ParseManifestName(std::string_view name) {
  const ManifestId id{NumberAt(name, kManifestFolder.size() + 1, 16, 16)};
  return name == ManifestName(id) ? std::optional(id) : std::nullopt;
}

std::optional<uint64_t> ParseNumberedName(std::string_view folder, std::string_view name) {
  const uint64_t number = NumberAt(name, folder.size() + 1, 20, 10);
  return name == NumberedName(folder, number) ? std::optional(number) : std::nullopt;
}

}  // namespace shardkeep::server
