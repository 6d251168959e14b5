// What is fuzzed: each parser of bytes from outside, and the code that then trusts its result.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

struct FuzzTarget {
  // Returns whether the input was accepted. A fault is a crash.
  bool (*run)(std::string_view input);
  // Inputs that it accepts.
  std::vector<std::string> seeds;
};

const std::map<std::string, FuzzTarget>& FuzzTargets();

}  // namespace shardkeep
