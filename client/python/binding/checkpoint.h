#pragma once

#include <memory>
#include <utility>

#include "module.h"

namespace shardkeep::internal::python {

// A Checkpoint whose lease Python can end without waiting for the garbage collector.
class OpenCheckpoint {
 public:
  explicit OpenCheckpoint(std::unique_ptr<Checkpoint> checkpoint)
      : checkpoint_(std::move(checkpoint)) {}

  // Raises once closed.
  Checkpoint& get();
  void Close();

 private:
  std::unique_ptr<Checkpoint> checkpoint_;
};

}  // namespace shardkeep::internal::python
