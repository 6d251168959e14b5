// What the parts of the extension share. shardkeep/_core.pyi documents it as Python sees it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/detail/nb_list.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "shardkeep/client.h"

// Any sequence of integers is a Dims.
template <>
struct nanobind::detail::type_caster<shardkeep::Dims> : list_caster<shardkeep::Dims, int64_t> {};

namespace shardkeep::internal::python {

namespace nb = nanobind;

void BindSaveState(nb::module_& module);
void BindCheckpoint(nb::module_& module);
void BindClient(nb::module_& module);
void BindFormats(nb::module_& module);
void BindOperations(nb::module_& module);

// A shardkeep.CheckpointInfo.
nb::object ToPython(const CheckpointInfo& info);

nb::object ToDatetime(absl::Time time);

inline nb::tuple ToTuple(const Dims& dims) { return nb::tuple(nb::cast(dims)); }

// Python passes memory as the integer from Tensor.data_ptr(), so that nothing links libtorch.
inline std::byte* ToPointer(uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// PyTorch counts strides in elements.
inline Dims ToByteStrides(Dims strides, DType dtype) {
  const int64_t element_bytes = ElementBytes(dtype);
  for (int64_t& stride : strides) stride *= element_bytes;
  return strides;
}

}  // namespace shardkeep::internal::python
