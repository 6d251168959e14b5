"""NumPy's dtypes and memory, as the C++ client takes them."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from shardkeep import _core
from shardkeep._state.numpy_values import dtype_named
from shardkeep._state.shards import Layout, LocalShardsContainer, whole

Array: TypeAlias = "np.ndarray[Any, Any]"

# Other subclasses, such as masked arrays, are more than their elements.
PLAIN_ARRAYS = (np.ndarray, np.memmap)

# The dtypes whose names and bits are the same in NumPy or ml_dtypes as in the stored format.
_SHARED = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)


def dtype_number(dtype: "np.dtype[Any]") -> int | None:
    """None for what no tensor holds, such as text, dates, records or big-endian numbers."""
    return None if dtype.metadata else _number_of(dtype)


@functools.lru_cache(maxsize=256)
def _number_of(dtype: "np.dtype[Any]") -> int | None:
    return _core.dtype_number(dtype.name) if dtype.name in _SHARED and dtype.isnative else None


@functools.cache
def numpy_dtype(number: int) -> "np.dtype[Any] | None":
    name = _core.dtype_name(number)
    return dtype_named(name) if name in _SHARED else None


def layout_of(node: Any) -> Layout:
    return node._layout if isinstance(node, LocalShardsContainer) else whole(node)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def strides_of(array: Array) -> tuple[int, ...] | None:
    """In elements, and empty if it is dense. None if it is reversed, or a field of records."""
    if array.flags.c_contiguous:
        return ()
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return None
    return tuple(stride // array.itemsize for stride in array.strides)


def region_of(array: Array, offsets: Sequence[int], sizes: Sequence[int]) -> Array:
    index: Any = (*(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True)), ...)
    region: Array = array[index]
    return region


def at_address(address: int, sizes: Sequence[int], dtype: "np.dtype[Any]") -> Array:
    """A dense array over memory that somebody else keeps alive."""
    memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(sizes)
