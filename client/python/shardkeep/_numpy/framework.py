"""NumPy, as saves and loads see it."""

from typing import Any

import numpy as np

from shardkeep._core import StoredEntry, dtype_name
from shardkeep._errors import invalid
from shardkeep._numpy.casts import convert
from shardkeep._numpy.memory import PLAIN_ARRAYS, Array, dtype_number, layout_of, numpy_dtype
from shardkeep._numpy.sources import ArraySources
from shardkeep._numpy.targets import ArrayTargets
from shardkeep._state.frameworks import Framework, Snapshot
from shardkeep._state.shards import LocalShardsContainer


class _Snapshot(Snapshot):
    def __init__(self, array: Any) -> None:
        self._array = array
        self._copies = [(local, local.copy()) for _, local in layout_of(array).shards]

    def restore(self) -> None:
        for local, copy in self._copies:
            if local.flags.writeable:
                local[...] = copy

    def was_written(self, now: Any, earlier: Any) -> bool:
        if earlier is self._array and now is not earlier:
            return True
        held = [local.tobytes() for _, local in layout_of(now).shards]
        return held != [copy.tobytes() for _, copy in self._copies]


class NumPy(Framework):
    plain_arrays = PLAIN_ARRAYS
    sources = ArraySources
    targets = ArrayTargets
    dtype_class = np.dtype

    def dtype(self, number: int) -> Any:
        return numpy_dtype(number)

    def convert(self, key: str, array: Any, dtype: int) -> Array:
        new_dtype = numpy_dtype(dtype)
        if new_dtype is None:
            raise invalid(key, f"is a NumPy array, and NumPy has no {dtype_name(dtype)}")
        return convert(key, array, new_dtype)

    def is_array(self, node: object) -> bool:
        if isinstance(node, LocalShardsContainer):
            return isinstance(node._layout.dtype, np.dtype)
        return type(node) in PLAIN_ARRAYS and self.is_dense(node)

    def is_dense(self, array: Any) -> bool:
        return type(array) not in PLAIN_ARRAYS or dtype_number(array.dtype) is not None

    def is_loose(self, array: Any) -> bool:
        return type(array) in PLAIN_ARRAYS

    def is_sharded(self, array: Any) -> bool:
        return type(array) not in PLAIN_ARRAYS

    def snapshot(self, array: Any) -> Snapshot:
        return _Snapshot(array)

    def looks_cleared(self, array: Any) -> bool:
        first = array.flat[0] if array.size > 1 else 0
        return bool(array.size and array.flat[-1] == first and (array == first).all())

    def fits(self, array: Any, entry: StoredEntry) -> bool:
        if type(array) not in PLAIN_ARRAYS or not array.flags.writeable:
            return False
        return entry.is_tensor_of(dtype_number(array.dtype) or 0, array.shape)

    def adopt(self, old: Any, new: Any) -> Any:
        return new  # Inside a value, one placeholder may stand for several arrays.

    def as_shard(self, array: Any) -> "Array | None":
        return array if type(array) in PLAIN_ARRAYS else None


FRAMEWORK = NumPy()
