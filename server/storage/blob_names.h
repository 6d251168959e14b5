// The name of each kind of blob. Users' text never appears in one.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "server/base/ids.h"

namespace shardkeep::server {

inline constexpr std::string_view kPackFolder = "packs";
inline constexpr std::string_view kManifestFolder = "manifests";
inline constexpr std::string_view kLogFolder = "log";
inline constexpr std::string_view kSnapshotFolder = "snapshots";
inline constexpr std::array kBlobFolders = {kPackFolder, kManifestFolder, kLogFolder,
                                            kSnapshotFolder};

// The name depends on the project, so knowing a pack's id opens nothing in another project.
std::string PackName(std::string_view project, PackId id);
std::string ManifestName(ManifestId id);
// For kLogFolder and kSnapshotFolder. Names sort as the numbers do.
std::string NumberedName(std::string_view folder, uint64_t number);

// Nothing for a name that the functions above do not make.
std::optional<PackId> ParsePackName(std::string_view name);
std::optional<ManifestId> ParseManifestName(std::string_view name);
std::optional<uint64_t> ParseNumberedName(std::string_view folder, std::string_view name);

}  // namespace shardkeep::server
