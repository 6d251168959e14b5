// The names by which a server says what it has that some earlier release lacks.
#pragma once

#include <array>
#include <string_view>

namespace shardkeep {

// Entry::from_numpy and Entry::may_differ.
inline constexpr std::string_view kNumpyFeature = "numpy";
// DType::kBcomplex32.
inline constexpr std::string_view kBcomplex32Feature = "bcomplex32";

inline constexpr std::array kFeatures = {kNumpyFeature, kBcomplex32Feature};

}  // namespace shardkeep
