#include "client/operations/cautions.h"

#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {

absl::Status CheckRemovable(std::string_view name, const CheckpointInfo& found) {
  if (found.name != name) {
    return Error(absl::StatusCode::kFailedPrecondition, "{} is a tag of {}; untag removes it", name,
                 found.name);
  }
  if (found.pinned) return Error({Reason::kPinned}, "{} is pinned; unpin it first", name);
  if (found.tags.empty()) return absl::OkStatus();
  return Error({Reason::kPinned}, "{} has the tag {}; move or remove the tag first", name,
               Quote(found.tags[0]));
}

std::string RewindWarning(std::string_view name, std::string_view rewound_from) {
  if (rewound_from.empty()) return "";
  return Printable(fmt::format(
      "{}/latest goes back from {} to {}, which has a lower step. From the next commit on, "
      "retention counts the higher steps as the older ones; pin or tag any that must stay",
      RunOf(name), LeafOf(rewound_from), LeafOf(name)));
}

}  // namespace shardkeep::internal
