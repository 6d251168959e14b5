// The libFuzzer entry points. Usage: FUZZ_TARGET=NAME fuzzer CORPUS_DIR [libFuzzer's flags]
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "tests/fuzz/targets.h"

namespace {
const shardkeep::FuzzTarget* target = nullptr;
}

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const char* name = std::getenv("FUZZ_TARGET");
  if (name == nullptr || *argc < 2) {
    for (const auto& known : shardkeep::FuzzTargets()) std::cout << known.first << '\n';
    std::exit(0);
  }
  target = &shardkeep::FuzzTargets().at(name);
  const std::filesystem::path corpus = (*argv)[1];
  for (size_t i = 0; i < target->seeds.size() && is_directory(corpus); ++i) {
    std::ofstream(corpus / ("seed-" + std::to_string(i))) << target->seeds[i];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target->run({reinterpret_cast<const char*>(data), size});
  return 0;
}
