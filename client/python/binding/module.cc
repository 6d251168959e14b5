#include "module.h"

#include <cstdio>
#include <cstdlib>

#include "call.h"

namespace shardkeep::internal::python {
namespace {

// An atexit handler in Python cannot set the exit status without cutting the other handlers short.
void FailAtExit() {
  Py_AtExit([] {
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

void Bind(nb::module_& module) {
  // Programs need not close their stores, and daemon threads keep theirs past the interpreter.
  nb::set_leak_warnings(false);
  AwaitNativeWorkAtExit();
  module.def("fail_at_exit", FailAtExit);
  module.def("dtype_number",
             [](std::string_view name) { return static_cast<int>(Unwrap(DTypeFromName(name))); });
  module.def("dtype_name", [](int number) { return DTypeName(Unwrap(DTypeFromNumber(number))); });
  module.def("dtype_bytes",
             [](int number) { return ElementBytes(Unwrap(DTypeFromNumber(number))); });
  BindSaveState(module);
  BindCheckpoint(module);
  BindClient(module);
  BindFormats(module);
  BindOperations(module);
}

}  // namespace
}  // namespace shardkeep::internal::python

NB_MODULE(_core, module) { shardkeep::internal::python::Bind(module); }
