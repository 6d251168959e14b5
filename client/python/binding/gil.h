// Letting go of the GIL and taking it again, on threads that may outlast the interpreter.
//
// Once Python is exiting, it ends any other thread that asks for the GIL by unwinding its stack,
// which aborts the process at the first destructor. Such a thread sleeps here instead, until the
// process is gone.
#pragma once

#include <Python.h>

#include "absl/functional/function_ref.h"

namespace shardkeep::internal::python {

// True from after the atexit handlers. Only the main thread runs Python from then on.
inline bool IsExiting() { return Py_IsInitialized() == 0; }

// Has the process wait briefly, as it exits, for the threads that are without the GIL. Otherwise
// they would still be in gRPC while its libraries are torn down.
void AwaitNativeWorkAtExit();

class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* const state_;
};

// For any thread. False, and `python` is not run, if the interpreter is exiting.
bool RunWithGil(absl::FunctionRef<void()> python);

}  // namespace shardkeep::internal::python
