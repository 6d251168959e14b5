// Keeping the dtype in a model's config.json true.
//
// Loaders convert the weights to the dtype that it states. So a stale one undoes a conversion, or
// rounds away what training in float32 has learnt.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "client/formats/export/selection.h"
#include "common/limits.h"

namespace shardkeep::internal {

inline constexpr char kConfigFile[] = "config.json";
// A larger file of that name is something else.
inline constexpr int64_t kMaxConfigBytes = 64 * kMiB;

struct ConfigOptions {
  // Whether the entries are only the model. If they may include an optimizer, their main dtype says
  // nothing of the model's.
  bool is_only_model = true;
  // Whether a configuration of transformers that states no dtype should get one.
  bool add_if_absent = false;
};

// `config` with its "dtype" and "torch_dtype" fields true of `entries`, and otherwise the same to
// the byte. The real dtype is the one that most elements have, quantized ones apart. A field of a
// part, such as "vision_config", stays if any weight has its dtype.
std::string WithRealDType(std::string config, std::span<const Selected> entries,
                          const ConfigOptions& options);

// What to tell a user who asked for no dtype, if that has changed the file called `name`.
std::string CorrectionNote(const std::string& name);

}  // namespace shardkeep::internal
