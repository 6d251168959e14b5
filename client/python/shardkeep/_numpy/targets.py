"""Tells a load where to put the elements of its NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkeep._core import LoadTargets, StoredEntry, dtype_bytes, dtype_name
from shardkeep._errors import FailedPreconditionError, invalid
from shardkeep._numpy.casts import can_convert, convert
from shardkeep._numpy.memory import (
    Array,
    address_of,
    at_address,
    layout_of,
    numpy_dtype,
    region_of,
    strides_of,
)
from shardkeep._numpy.occupied import Occupied
from shardkeep._state.frameworks import Differences, Taken, Targets
from shardkeep._state.packed import Packed
from shardkeep._state.shards import overlaps_itself

_PACKED = "is one of PyTorch's tensor subclasses, which an array cannot hold"


class ArrayTargets(Targets):
    def __init__(self, wanted: LoadTargets, differences: Differences) -> None:
        super().__init__(wanted, differences)
        self._destinations = Occupied()

    def fill(self, entry: StoredEntry, array: Any, cast: bool) -> Any:
        if isinstance(entry, Packed):
            self._differences.mismatches[entry.key] = _PACKED
            return array
        dtype, shape, shards = layout_of(array)
        stored_dtype = numpy_dtype(entry.dtype)
        possible = stored_dtype is not None and can_convert(stored_dtype, dtype)
        stored: object = dtype_name(entry.dtype) if stored_dtype is None else stored_dtype
        if self._differences.check(entry, shape, stored, dtype, cast, possible):
            for offsets, local in shards:
                if not _is_fillable(local):
                    raise invalid(entry.key, "is read-only, or has elements that share memory")
                self._fill_box(entry, offsets, local)
        return array

    def fill_if_free(self, entry: StoredEntry, array: Any, cast: bool, taken: Taken) -> Any:
        if not _is_fillable(array) or (array.size and self._destinations.overlaps(array, taken())):
            return None
        return self.fill(entry, array, cast)

    def new_array(self, entry: StoredEntry, like: Any = None) -> Callable[[], Array]:
        if isinstance(entry, Packed):
            raise invalid(entry.key, _PACKED)
        dtype = numpy_dtype(entry.dtype)
        if dtype is None:
            raise FailedPreconditionError(
                f"{entry.key!r} is {dtype_name(entry.dtype)}, which NumPy lacks, so loading it "
                "needs PyTorch, which is not installed",
                keys=[entry.key],
            )
        array = np.empty(entry.shape, dtype)
        if array.size:
            self._fill_box(entry, (0,) * array.ndim, array)
        return lambda: array

    def _fill_box(self, entry: StoredEntry, offsets: tuple[int, ...], local: Array) -> None:
        self._destinations.add(local)
        stored_dtype, strides = numpy_dtype(entry.dtype), strides_of(local)
        if strides is not None and local.dtype == stored_dtype:
            self._wanted.add(entry, offsets, local.shape, address_of(local), strides)
        else:
            deliver = functools.partial(_deliver, entry.key, stored_dtype, local)
            holds_all_bits = local.dtype == stored_dtype or (
                local.itemsize > dtype_bytes(entry.dtype) and local.dtype.kind != "c"
            )
            fetch = functools.partial(_fetch, stored_dtype, local) if holds_all_bits else None
            self._wanted.add_delivered(entry, offsets, local.shape, deliver, fetch)


def _is_fillable(array: Array) -> bool:
    if array.flags.c_contiguous or not array.flags.writeable:
        return array.flags.writeable
    return not overlaps_itself(array.shape, list(map(abs, array.strides)), array.itemsize)


def _deliver(
    key: str, dtype: Any, local: Array, offsets: list[int], sizes: list[int], address: int
) -> None:
    arrived = at_address(address, sizes, dtype)
    region_of(local, offsets, sizes)[...] = convert(key, arrived, local.dtype)


def _fetch(dtype: Any, local: Array, offsets: list[int], sizes: list[int], address: int) -> None:
    with np.errstate(all="ignore"):  # What does not convert fails its digest, and comes whole.
        at_address(address, sizes, dtype)[...] = region_of(local, offsets, sizes)
