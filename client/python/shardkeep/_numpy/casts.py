"""Converts dtypes at load. Rounding between floating-point types is the only loss allowed."""

from typing import Any

import numpy as np

from shardkeep._errors import cannot_cast
from shardkeep._numpy.memory import Array


def can_convert(source: "np.dtype[Any]", target: "np.dtype[Any]") -> bool:
    return source.kind != "c" or target.kind == "c"


def convert(key: str, array: Array, dtype: "np.dtype[Any]") -> Array:
    """Converts an array, or raises if an element is outside what `dtype` can hold."""
    if array.dtype == dtype:
        return array
    wide = np.complex128 if dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        # ml_dtypes' types, of the kind "V" or "f", do not all convert to each other.
        exact = array.astype(np.float32) if array.itemsize < 4 else array
        result = exact.astype(dtype)
        before, after = exact.astype(wide), result.astype(wide)
        if dtype.kind in "biu":  # The first test misses a wrapped sign, and the second low bits.
            lost = (result.astype(exact.dtype) != exact) | (after != before)
        else:  # What overflows becomes infinite or, in a type with no infinity, not a number.
            lost = np.where(
                np.isfinite(before), ~np.isfinite(after), np.isinf(before) & np.isnan(after)
            )
    if lost.any():
        raise cannot_cast(key, array.dtype, dtype, array[lost][0])
    return result
