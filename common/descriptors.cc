#include "common/descriptors.h"

#include <sys/resource.h>

#include <filesystem>

namespace shardkeep {

int64_t DescriptorLimit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return static_cast<int64_t>(files.rlim_cur);
}

void RaiseDescriptorLimit() {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

int64_t CountOpenDescriptors() {
  int64_t count = -1;  // Counting takes one.
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    ++count;
  }
  return error ? DescriptorLimit() : count;
}

}  // namespace shardkeep
