// The bytes that a client's delta saves last sent, which the next ones are compared with.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/mutex.h"

namespace shardkeep::internal {

// The elements of pieces, by their encoded digests.
using KeptPieces = std::multimap<std::string, std::string, std::less<>>;

// Thread-safe.
class KeptCopies {
 public:
  struct Saver {
    std::string run;
    std::string group;
    int rank = 0;

    friend auto operator<=>(const Saver&, const Saver&) = default;
  };

  // Hands a saver its copy for the length of a save. One that has never saved gets another run's
  // copy of the same plan, so that a trainer which moves from run to run still has only one.
  KeptPieces Take(const Saver& saver, std::string_view plan_fingerprint);
  void Put(const Saver& saver, std::string_view plan_fingerprint, KeptPieces pieces);

 private:
  struct Copy {
    std::string plan_fingerprint;
    KeptPieces pieces;
  };

  Mutex mu_;
  std::map<Saver, Copy> copies_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::internal
