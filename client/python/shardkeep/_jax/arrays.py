"""What saves and loads both ask about a JAX array: its dtype, and the boxes on this process."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from shardkeep._errors import invalid
from shardkeep._numpy.memory import dtype_number


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def box_of(index: Any, shape: tuple[int, ...]) -> Box:
    """`index` is a slice for each dimension."""
    ranges = [range(size)[part] for part, size in zip(index, shape, strict=True)]
    return Box(tuple(it.start for it in ranges), tuple(map(len, ranges)))


@functools.lru_cache(maxsize=1024)
def local_boxes(sharding: Sharding, shape: tuple[int, ...]) -> dict[Box, Any]:
    """The distinct boxes on this process's devices, each with the first device that holds it."""
    boxes: dict[Box, Any] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        boxes.setdefault(box_of(index, shape), device)
    return boxes


def scalar_like(dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)  # type: ignore[no-untyped-call]


def is_key(dtype: Any) -> bool:
    """Whether it is the dtype of a typed random key."""
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def check_storable(key: str, dtype: Any, sharding: Sharding | None) -> None:
    if not isinstance(dtype, np.dtype) or dtype_number(dtype) is None:
        raise invalid(key, f"has the dtype {dtype}, which a checkpoint cannot hold")
    if isinstance(sharding, NamedSharding) and sharding.spec.unreduced:
        raise invalid(key, "is unreduced, so its devices hold partial sums; reshard it first")
