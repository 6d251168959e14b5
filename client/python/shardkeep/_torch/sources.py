"""Tells a save where the elements of its tensors are."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardkeep._core import SaveState
from shardkeep._errors import invalid
from shardkeep._state import values
from shardkeep._state.frameworks import Sources, StagingBuffer
from shardkeep._state.nesting import place_below
from shardkeep._state.shards import Layout
from shardkeep._torch import subclasses
from shardkeep._torch.layouts import layout_of
from shardkeep._torch.memory import (
    ORDINARY_DTYPES,
    Copier,
    SideStreams,
    address_of,
    dtype_number,
    is_wrapper,
    on_cpu,
    ordinary_address,
)
from shardkeep._torch.ties import Ties

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU.


class TensorSources(Sources):
    def __init__(self, state: SaveState, server_has: Callable[[str], bool]) -> None:
        super().__init__(state, server_has)
        self._add_whole = state.add_whole
        self._streams = SideStreams()
        self._borrowed: list[torch.Tensor] = []
        self._copiers: dict[int, Copier] = {}
        self._ties = Ties[int]()  # Tagged with their indexes.

    def add_if_ordinary(self, key: str, nesting: bytes, array: Any) -> bool:
        address = ordinary_address(array)
        if not (address and self._ties.add_if_first(address, array, len(self._state))):
            return False
        self._add_whole(key, nesting, ORDINARY_DTYPES[array.dtype], array.shape, address)
        return True

    def add(self, key: str, nesting: bytes, array: Any, per_rank: bool) -> None:
        layout = layout_of(key, array)
        if per_rank and (layout is None or any(local is not array for _, local in layout.shards)):
            raise invalid(key, "is both sharded and PerRank; wrap its local tensor instead")
        if layout and subclasses.is_packed(key, array, layout):
            self.add_packed(key, nesting, layout, per_rank)
        elif layout:
            self.add_layout(key, nesting, layout, per_rank)

    def add_packed(self, key: str, nesting: bytes, layout: Layout, per_rank: bool = False) -> None:
        """Adds a tensor subclass as its inner tensors."""
        if per_rank:  # Ranks' copies are single entries.
            whole = layout.shards[0][1] if layout.shards else torch.empty(layout.shape)
            return self._state.add_value(key, nesting, values.encode(key, whole.detach()), True)
        place = place_below(key, nesting)
        for name, part in subclasses.entries_of(layout).items():
            part_key, part_nesting = place.prefix + name, place.spell_out(name)
            if isinstance(part, torch.Tensor):
                self.add(part_key, part_nesting, part, False)
            else:
                self._state.add_value(part_key, part_nesting, values.encode(part_key, part), False)

    def add_layout(self, key: str, nesting: bytes, layout: Layout, per_rank: bool = False) -> None:
        dtype, shape, shards = layout
        if shards and not per_rank:
            origin = self._ties.find_or_add(layout, len(self._state))
            if origin is not None:
                return self._state.add_tied(key, nesting, origin)
        self._state.add_tensor(key, nesting, dtype_number(dtype), shape, per_rank)
        for offsets, local in shards:
            if is_wrapper(local) and is_wrapper(local := subclasses.unwrapped(local)):
                local = on_cpu(local)  # It does not say what it holds.
            if address := address_of(key, local):
                self._borrowed.append(local)
                strides = () if local.is_contiguous() else local.stride()
                self._state.add_shard(offsets, local.shape, address, strides)
            else:
                copier = Copier(key, local, dtype, self._streams)
                number = self._state.add_fetched_shard(offsets, local.shape, copier.fetch)
                self._copiers[number] = copier

    def follow_caller(self) -> None:
        self._streams.follow_caller()

    def pinned(self, buffer: StagingBuffer) -> StagingBuffer:
        if buffer.is_pinned or not self._streams:
            return buffer
        return buffer._replace(owner=_Pinned(buffer), is_pinned=True)

    def copy_threads(self) -> int:
        return torch.get_num_threads()

    def stage(self, buffer: StagingBuffer, offsets: list[int]) -> None:
        memory = buffer.owner.memory if buffer.is_pinned else buffer.owner
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        for number, copier in self._copiers.items():
            copier.stage(whole[offsets[number] :])
        self._streams.synchronize()


class _Pinned:
    """Pins memory where it lies. PyTorch's allocator would round it up to a power of two."""

    def __init__(self, buffer: StagingBuffer) -> None:
        self.memory = buffer.owner
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(
            runtime.cudaHostRegister(buffer.address, buffer.size_bytes, _PORTABLE)
        )
        # This runs before the memory is unmapped. At exit there is nothing left to do.
        weakref.finalize(self, runtime.cudaHostUnregister, buffer.address).atexit = False
