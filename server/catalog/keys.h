// The key of each kind of catalog row. Snapshots hold rows, so this is part of the stored format.
#pragma once

#include <string>
#include <string_view>

#include "server/base/ids.h"

namespace shardkeep::server::keys {

// Each kind's prefix, what follows it in the key, and the value.
inline constexpr std::string_view kApplied = "A";    // Nothing: AppliedRow.
inline constexpr std::string_view kDamage = "D";     // Origin: its damaged slots.
inline constexpr std::string_view kEpoch = "E";      // The number of a new-epoch record: nothing.
inline constexpr std::string_view kHome = "H";       // An origin that moved: the pack it is in.
inline constexpr std::string_view kManifest = "M";   // Manifest id: ManifestRow.
inline constexpr std::string_view kName = "N";       // RUN/NAME: Checkpoint.
inline constexpr std::string_view kOrder = "O";      // Run, a zero byte, version: Checkpoint.
inline constexpr std::string_view kPack = "P";       // Pack id: PackRecord.
inline constexpr std::string_view kOutcome = "Q";    // RequestKey.id: OutcomeRow.
inline constexpr std::string_view kRun = "R";        // Run: RunRow.
inline constexpr std::string_view kTag = "T";        // RUN/TAG: Checkpoint.
inline constexpr std::string_view kUse = "U";        // Origin, manifest id: the slots it uses.
inline constexpr std::string_view kCondemned = "X";  // A blob still to be deleted: nothing.
inline constexpr std::string_view kRetention = "Y";  // Run: Retention.
inline constexpr std::string_view kUnnamed = "Z";    // A manifest with no references: nothing.

inline std::string Of(std::string_view kind, std::string_view rest) {
  return std::string(kind).append(rest);
}
inline std::string Of(std::string_view kind, uint64_t number) {
  return Of(kind, BigEndian(number));
}
inline std::string Of(std::string_view kind, ManifestId id) { return Of(kind, Number(id)); }
inline std::string Of(std::string_view kind, PackId id) { return Of(kind, id.Encode()); }

// The prefix of a run's kOrder rows. A name has no zero byte.
inline std::string OrderOf(std::string_view run) { return Of(kOrder, run) + '\0'; }

// The run of a kOrder row's key.
inline std::string_view RunOfOrder(std::string_view key) {
  return key.substr(kOrder.size(), key.find('\0') - kOrder.size());
}

}  // namespace shardkeep::server::keys
