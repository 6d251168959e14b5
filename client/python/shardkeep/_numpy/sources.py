"""Tells a save where the elements of its NumPy arrays are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from shardkeep._core import SaveState
from shardkeep._errors import invalid
from shardkeep._numpy.memory import (
    Array,
    address_of,
    at_address,
    dtype_number,
    layout_of,
    region_of,
    strides_of,
)
from shardkeep._state import values
from shardkeep._state.frameworks import Sources, StagingBuffer
from shardkeep._state.shards import LocalShardsContainer


class ArraySources(Sources):
    def __init__(self, state: SaveState, server_has: Callable[[str], bool]) -> None:
        super().__init__(state, server_has)
        self._borrowed: list[Array] = []
        self._fetched: dict[int, Array] = {}

    def add_if_ordinary(self, key: str, nesting: bytes, array: Any) -> bool:
        number = dtype_number(array.dtype)
        if not (number and array.size and array.flags.c_contiguous and self._server_has("numpy")):
            return False
        self._state.add_whole(key, nesting, number, array.shape, address_of(array))
        self._state.mark_numpy(True)
        return True

    def add(self, key: str, nesting: bytes, array: Any, per_rank: bool) -> None:
        is_sharded = isinstance(array, LocalShardsContainer)
        if is_sharded and per_rank:
            raise invalid(key, "is both sharded and PerRank; wrap its local array instead")
        if not is_sharded and not self._server_has("numpy"):
            return self._state.add_value(key, nesting, values.encode(key, array), per_rank)
        dtype, shape, shards = layout_of(array)
        self._state.add_tensor(key, nesting, dtype_number(dtype) or 0, shape, per_rank)
        self._state.mark_numpy(not is_sharded and not per_rank)
        for offsets, local in shards:
            if (strides := strides_of(local)) is not None:
                self._borrowed.append(local)
                self._state.add_shard(offsets, local.shape, address_of(local), strides)
            else:
                fetch = functools.partial(_fetch, local)
                self._fetched[self._state.add_fetched_shard(offsets, local.shape, fetch)] = local

    def stage(self, buffer: StagingBuffer, offsets: list[int]) -> None:
        for number, local in self._fetched.items():
            _fetch(local, [0] * local.ndim, local.shape, buffer.address + offsets[number])


def _fetch(local: Array, offsets: Sequence[int], sizes: Sequence[int], address: int) -> None:
    at_address(address, sizes, local.dtype)[...] = region_of(local, offsets, sizes)
