// Runs a blocking call of the C++ client for a Python thread.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <utility>

#include "absl/status/statusor.h"
#include "client/formats/progress.h"
#include "gil.h"
#include "module.h"

namespace shardkeep::internal::python {

// Raises the subclass of shardkeep.Error that fits `status`, unless it is OK. Needs the GIL.
void Unwrap(const absl::Status& status);

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

// One call. It runs without the GIL, and Ctrl-C ends it, as does the interpreter's exit.
//
// A Python exception cannot unwind through the client's threads. So one that a callback or a signal
// handler raises travels as a status, and is raised again once the call has returned.
class Call {
 public:
  // `on_progress` is null, None, or a borrowed callable that takes the bytes done so far.
  explicit Call(double timeout_seconds, nb::handle on_progress = {});
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const CallOptions& options() const { return options_; }

  // Returns the value of `body`, which gives a Status or a StatusOr, or raises its failure.
  template <typename Body>
  auto Run(Body body) {
    auto result = [&] {
      const WithoutGil released;
      return body();
    }();
    if (exception_) std::rethrow_exception(exception_);
    return Unwrap(std::move(result));
  }

  // Runs `python` with the GIL. For any thread, during Run.
  absl::Status CallBack(const std::function<void()>& python);

  // `on_progress` is None, or a borrowed callable that takes the bytes done and the bytes in all.
  Progress ProgressTo(nb::handle on_progress);

  // Calls `copy(offsets, sizes, address)`: the Python form of a Fetch or a Deliver.
  absl::Status CopyRegion(nb::handle copy, const Box& region, const std::byte* bytes);

 private:
  CallOptions options_;
  std::atomic<bool> has_raised_ = false;
  std::exception_ptr exception_;  // The first one. Guarded by the GIL.
};

}  // namespace shardkeep::internal::python
