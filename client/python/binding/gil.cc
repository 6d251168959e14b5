#include "gil.h"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"

namespace shardkeep::internal::python {
namespace {

// Long enough to cancel a call to a server that is frozen.
constexpr int kMostPauses = 1000;
constexpr absl::Duration kPause = absl::Milliseconds(5);

std::atomic<int> threads_without_gil = 0;
// A call whose callback sleeps will never end.
std::atomic<bool> a_callback_sleeps = false;

[[noreturn]] void SleepForever() {
  for (;;) pause();
}

// Other libraries' threads are not held, since their owners may join them.
thread_local bool has_called = false;
thread_local bool is_in_callback = false;

// Our Python code calls PyTorch, which takes the GIL back in destructors. When Python ends a thread
// there, the unwinding cannot be caught, and goes to std::terminate.
void HoldThreadsThatPythonEnds() {
  static std::terminate_handler previous = nullptr;
  previous = std::set_terminate([] {
    const bool is_ours = (has_called || is_in_callback) && gettid() != getpid();
    if (is_ours && IsExiting() && !std::current_exception()) {
      if (is_in_callback) a_callback_sleeps = true;
      SleepForever();
    }
    previous();
  });
}

}  // namespace

void AwaitNativeWorkAtExit() {
  HoldThreadsThatPythonEnds();
  pthread_atfork(nullptr, nullptr, [] { threads_without_gil = 0; });
  Py_AtExit([] {
    for (int i = 0; i < kMostPauses && threads_without_gil > 0 && !a_callback_sleeps; ++i) {
      absl::SleepFor(kPause);
    }
  });
}

WithoutGil::WithoutGil() : state_((++threads_without_gil, PyEval_SaveThread())) {
  has_called = true;
}

WithoutGil::~WithoutGil() {
  --threads_without_gil;
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    SleepForever();
  }
}

bool RunWithGil(absl::FunctionRef<void()> python) {
  if (IsExiting()) return false;
  std::optional<PyGILState_STATE> state;
  is_in_callback = true;
  const absl::Cleanup release = [&] {
    is_in_callback = false;
    if (state) PyGILState_Release(*state);
  };
  try {
    state = PyGILState_Ensure();
    python();
  } catch (const abi::__forced_unwind&) {
    a_callback_sleeps = true;
    SleepForever();
  }
  return true;
}

}  // namespace shardkeep::internal::python
