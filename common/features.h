// The names by which a server says what it has that some earlier release lacks.
#pragma once

#include <array>
#include <string_view>

namespace shardkeep {

// Entry::from_numpy and Entry::may_differ.
inline constexpr std::string_view kNumpyFeature = "numpy";
// DType::kBcomplex32.
inline constexpr std::string_view kBcomplex32Feature = "bcomplex32";
// Waiting for a run's next checkpoint.
inline constexpr std::string_view kFollowFeature = "follow";
// Saves and loads that send differences.
inline constexpr std::string_view kDeltasFeature = "deltas";
// Tags, edits of labels, Retention::keep_unscored, and where a checkpoint came from.
inline constexpr std::string_view kTagsFeature = "tags";

inline constexpr std::array kFeatures = {kNumpyFeature, kBcomplex32Feature, kFollowFeature,
                                         kDeltasFeature, kTagsFeature};

}  // namespace shardkeep
