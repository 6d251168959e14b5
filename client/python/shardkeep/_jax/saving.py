"""Describes a pytree as a state of NumPy arrays. On a CPU, they are views of JAX's buffers."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from shardkeep._errors import invalid
from shardkeep._jax import trees
from shardkeep._jax.arrays import check_storable, is_key, local_boxes
from shardkeep._jax.trees import Leaf
from shardkeep._per_rank import PerRank
from shardkeep._state.shards import Layout, LocalShardsContainer, wrap


class SavedTree:
    """A pytree as a Stateful object.

    So the work is done inside the save, which tells the other ranks if it fails here. It keeps no
    view of a buffer, since JAX cannot donate a buffer that has one.
    """

    def __init__(self, tree: Any) -> None:
        self._tree = tree

    def state_dict(self) -> dict[Hashable, Any]:
        with jax.transfer_guard("allow"):  # A guard is for transfers that nobody asked for.
            return self._state()

    def _state(self) -> dict[Hashable, Any]:
        leaves = [it for it in trees.flatten(self._tree)[0] if not trees.is_function(it.node)]
        arrays = {leaf.key: _elements(leaf) for leaf in leaves if trees.is_array(leaf.node)}
        for array in arrays.values():
            array.copy_to_host_async()  # All the copies start before any is waited for.
        state = trees.nest(((it, _stored(it, arrays.get(it.key))) for it in leaves), self._tree)
        types = [(it.key, _type_of(it.node)) for it in leaves if it.key in arrays]
        if unusual := tuple(pair for pair in types if pair[1]):
            state[trees.TYPES_KEY] = unusual
        return state

    def load_state_dict(self, state: object) -> None:
        raise TypeError("JAX's arrays are immutable, so a load returns a new tree")


def _elements(leaf: Leaf) -> jax.Array:
    """A leaf as an array of numbers that can be stored."""
    array = leaf.node
    if isinstance(array, jax.ShapeDtypeStruct):
        raise invalid(leaf.key, "is a ShapeDtypeStruct, which has no elements to save")
    if array.is_deleted():
        raise invalid(leaf.key, "has been deleted, or donated to a computation")
    if leaf.per_rank and not array.is_fully_addressable:
        raise invalid(leaf.key, "is PerRank, but is also on the devices of other processes")
    elements: jax.Array = jax.random.key_data(array) if is_key(array.dtype) else array
    check_storable(leaf.key, elements.dtype, elements.sharding)
    return elements


def _type_of(array: Any) -> str | None:
    if is_key(array.dtype):
        return str(array.dtype)
    return trees.WEAK if array.weak_type else None


def _stored(leaf: Leaf, array: jax.Array | None) -> Any:
    if leaf.per_rank:
        return PerRank(leaf.node if array is None else np.asarray(array))
    if array is None:
        return leaf.node
    return wrap(LocalShardsContainer, Layout(array.dtype, array.shape, _local_shards(array)))


def _local_shards(array: jax.Array) -> list[tuple[tuple[int, ...], Any]]:
    boxes = local_boxes(array.sharding, array.shape)
    if not boxes or 0 in array.shape:
        return []
    if array.is_fully_replicated:
        return [((0,) * array.ndim, np.asarray(array))]
    # The first holder of each box is the one that `copy_to_host_async` copies from.
    data = {shard.device: shard.data for shard in array.addressable_shards}
    return [(box.offsets, np.asarray(data[device])) for box, device in boxes.items()]
