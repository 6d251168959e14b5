"""NumPy, as saves and loads see it."""

from typing import Any

import numpy as np

from shardkeep._core import StoredEntry
from shardkeep._numpy.memory import PLAIN_ARRAYS, Array, dtype_number, numpy_dtype
from shardkeep._numpy.sources import ArraySources
from shardkeep._numpy.targets import ArrayTargets
from shardkeep._state.frameworks import Framework
from shardkeep._state.shards import LocalShardsContainer


class NumPy(Framework):
    plain_arrays = PLAIN_ARRAYS
    sources = ArraySources
    targets = ArrayTargets
    dtype_class = np.dtype

    def dtype(self, number: int) -> Any:
        return numpy_dtype(number)

    def is_array(self, node: object) -> bool:
        if isinstance(node, LocalShardsContainer):
            return isinstance(node._layout.dtype, np.dtype)
        return type(node) in PLAIN_ARRAYS and self.is_dense(node)

    def is_dense(self, array: Any) -> bool:
        return type(array) not in PLAIN_ARRAYS or dtype_number(array.dtype) is not None

    def fits(self, array: Any, entry: StoredEntry) -> bool:
        if type(array) not in PLAIN_ARRAYS or not array.flags.writeable:
            return False
        return entry.is_tensor_of(dtype_number(array.dtype) or 0, array.shape)

    def adopt(self, old: Any, new: Any) -> Any:
        if type(old) not in PLAIN_ARRAYS or type(new) is not np.ndarray or not old.flags.writeable:
            return new
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            return new
        old[...] = new
        return old

    def as_shard(self, array: Any) -> "Array | None":
        return array if type(array) in PLAIN_ARRAYS else None


FRAMEWORK = NumPy()
