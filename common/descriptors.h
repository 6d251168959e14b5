// The process's use of file descriptors, of which each connection takes one.
#pragma once

#include <cstdint>

namespace shardkeep {

// An operator can change it while the server runs.
int64_t DescriptorLimit();
// Raises it as far as the process may by itself.
void RaiseDescriptorLimit();
int64_t CountOpenDescriptors();

}  // namespace shardkeep
