"""Memory on the host for a load to fill, which then becomes a JAX array."""

import contextlib
import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from shardkeep._errors import invalid
from shardkeep._jax import hooks
from shardkeep._jax.arrays import Box, box_of, check_storable, is_key, local_boxes, scalar_like
from shardkeep._numpy.memory import Array, address_of
from shardkeep._state.shards import Layout

# A CPU device takes over memory that is aligned like this, and copies any other.
_ALIGNMENT_BYTES = 64


class Blank:
    """This process's boxes of a new array that is like an array or a `ShapeDtypeStruct`."""

    def __init__(self, key: str, like: Any) -> None:
        self._like = like
        self._sharding = _sharding_of(key, like)
        self._shape, self._dtype = like.shape, like.dtype
        if is_key(like.dtype):
            words, _ = _key_format(like.dtype)
            self._shape, self._dtype = like.shape + words.shape, words.dtype
        check_storable(key, self._dtype, self._sharding)
        if (narrowed := jax.dtypes.canonicalize_dtype(self._dtype)) != self._dtype:
            raise invalid(
                key, f"is {self._dtype}, which JAX narrows to {narrowed} without jax_enable_x64"
            )
        whole = Box((0,) * len(self._shape), self._shape)
        boxes = [whole] if self._sharding is None else local_boxes(self._sharding, self._shape)
        self._buffers = {box: _aligned(box.sizes, self._dtype) for box in boxes}

    def layout(self) -> Layout:
        held = [(box.offsets, local) for box, local in self._buffers.items() if local.size]
        return Layout(self._dtype, self._shape, held)

    def fill(self, number: Array) -> None:
        for local in self._buffers.values():
            local[...] = number

    def finish(self, weak: bool) -> jax.Array:
        """Gives the filled memory to the devices. Call it once."""
        buffers, self._buffers = self._buffers, {}
        if self._sharding is None:
            array = self._uncommitted(*buffers.values())
        else:
            array = jax.make_array_from_callback(
                self._shape,
                self._sharding,
                lambda index: buffers[box_of(index, self._shape)],
                self._dtype,
            )
        if is_key(self._like.dtype):
            array = jax.random.wrap_key_data(array, impl=_key_format(self._like.dtype)[1])
        elif weak:
            array = hooks.weakly_typed(array)
        return array

    def _uncommitted(self, whole: Array) -> jax.Array:
        """An array that `jit` may move, as it must a step counter beside sharded weights."""
        # An array that has been donated still has its sharding, but no `device`.
        devices = self._like.sharding.device_set if isinstance(self._like, jax.Array) else ()
        with jax.default_device(*devices) if devices else contextlib.nullcontext():
            array: jax.Array = jax.device_put(whole)
        return array


def _sharding_of(key: str, like: Any) -> Sharding | None:
    """None if `like` is not committed to any devices."""
    sharding: Sharding | None = like.sharding
    if not isinstance(like, jax.ShapeDtypeStruct):
        return sharding if like.committed or like.sharding.num_devices > 1 else None
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
        return sharding
    # `eval_shape` names the axes of a mesh, but not its devices.
    if sharding.mesh.empty:
        return None
    mesh = jax.sharding.get_mesh()
    if mesh.shape_tuple != sharding.mesh.shape_tuple:
        raise invalid(key, "is sharded over an abstract mesh; load under jax.set_mesh(mesh)")
    return sharding.update(mesh=mesh)


@functools.cache
def _key_format(dtype: Any) -> tuple[Any, Any]:
    """The shape and dtype of one random key's data, and its algorithm."""
    algorithms = []

    def data_of(key: jax.Array) -> jax.Array:
        algorithms.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    return jax.eval_shape(data_of, scalar_like(dtype)), algorithms[0]


def _aligned(sizes: tuple[int, ...], dtype: "np.dtype[Any]") -> Array:
    memory = np.empty(math.prod(sizes) * dtype.itemsize + _ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(sizes, dtype, memory, -address_of(memory) % _ALIGNMENT_BYTES)
