"""Tells a load where to put the elements of its tensors."""

from collections.abc import Callable
from typing import Any

import torch

from shardkeep._core import LoadTargets, StoredEntry
from shardkeep._errors import invalid
from shardkeep._state.frameworks import Differences, Targets
from shardkeep._state.shards import Layout, overlaps_itself
from shardkeep._torch.casts import can_convert
from shardkeep._torch.layouts import is_dense, is_meta, layout_of, materialize
from shardkeep._torch.memory import (
    Copier,
    SideStreams,
    address_of,
    dtype_number,
    is_wrapper,
    ordinary_address,
    torch_dtype,
)
from shardkeep._torch.ties import Ties


class TensorTargets(Targets):
    def __init__(self, wanted: LoadTargets, differences: Differences) -> None:
        super().__init__(wanted, differences)
        self._streams = SideStreams()
        self._destinations: list[torch.Tensor] = []
        self._ties = Ties[StoredEntry]()
        self._materialized: dict[int, tuple[object, torch.Tensor]] = {}
        self._afterwards: list[Callable[[], object]] = []

    def fill(self, entry: StoredEntry, array: Any, cast: bool) -> Any:
        if self.fill_if_ordinary(entry, array):
            return array
        if not entry.is_tensor or not is_dense(array):
            self._mismatch(entry.key, "is a dense tensor on one side only")
            return array
        real = self._materialize(array) if is_meta(array) else array
        if layout := layout_of(entry.key, real):
            self.fill_layout(entry, layout, cast)
        return real

    def new_array(self, entry: StoredEntry) -> torch.Tensor:
        tensor = torch.empty(entry.shape, dtype=torch_dtype(entry.dtype), device="cpu")
        if address := tensor.data_ptr():
            self._wanted.add_whole(entry, address)
        return tensor

    def begin(self) -> None:
        # Autograd cannot see writes by address, and would trust what it saved before them.
        torch.autograd.graph.increment_version(self._destinations)
        self._streams.follow_caller()

    def finish(self) -> None:
        with torch.no_grad():
            for step in self._afterwards:
                step()

    def fill_if_ordinary(self, entry: StoredEntry, node: Any) -> bool:
        """The short cut for a whole, untied tensor that is just as it was stored."""
        address = ordinary_address(node)
        if not (address and entry.is_tensor_of(dtype_number(node.dtype), node.shape)):
            return False
        if not self._ties.add_if_first(address, node, entry):
            return False
        self._destinations.append(node)
        self._wanted.add_whole(entry, address)
        return True

    def fill_layout(self, entry: StoredEntry, layout: Layout, cast: bool) -> None:
        """Asks for a stored tensor's elements in the shards of `layout`."""
        stored_dtype = torch_dtype(entry.dtype)
        dtype, shape, shards = layout
        possible = stored_dtype == dtype or can_convert(stored_dtype, dtype)
        if not self._differences.check(entry, shape, stored_dtype, dtype, cast, possible):
            return None
        if shards and (earlier := self._ties.find_or_add(layout, entry)):
            return self._fill_again(entry, earlier, layout)
        for offsets, local in shards:
            self.fill_box(entry, offsets, local)

    def fill_box(self, entry: StoredEntry, offsets: tuple[int, ...], local: torch.Tensor) -> None:
        """Asks for the box at `offsets` in a non-empty tensor, converted to that tensor's dtype."""
        if is_wrapper(local):  # Its slices need not be views, so it is filled in one go.
            wrapper, local = (
                local.detach(),
                torch.empty(local.shape, dtype=local.dtype, device="cpu"),
            )
            self._afterwards.append(lambda: wrapper.copy_(local))
        stored_dtype = torch_dtype(entry.dtype)
        address, sizes, strides = address_of(entry.key, local), local.shape, local.stride()
        if not local.is_contiguous() and overlaps_itself(sizes, strides):
            raise invalid(entry.key, "has elements that share memory, so it cannot be filled")
        self._destinations.append(local)
        if address and local.dtype == stored_dtype:
            self._wanted.add(entry, offsets, sizes, address, strides)
        else:
            copier = Copier(entry.key, local, stored_dtype, self._streams)
            self._wanted.add_delivered(entry, offsets, sizes, copier.deliver)

    def _fill_again(self, entry: StoredEntry, earlier: StoredEntry, layout: Layout) -> None:
        """Two keys lead to one destination. Unless they were saved tied, they may disagree."""
        if (entry.tied_to or entry.key) == (earlier.tied_to or earlier.key):
            return
        copies = [torch.empty(t.shape, dtype=t.dtype, device="cpu") for _, t in layout.shards]
        for (offsets, _), copy in zip(layout.shards, copies, strict=True):
            self.fill_box(entry, offsets, copy)

        def compare() -> None:
            for (_, local), copy in zip(layout.shards, copies, strict=True):
                filled = torch.empty_like(copy).copy_(local)
                if not torch.equal(*(t.view(-1).view(torch.uint8) for t in (filled, copy))):
                    self._mismatch(
                        entry.key, f"differs from {earlier.key!r}, yet they are tied here"
                    )

        self._afterwards.append(compare)

    def _materialize(self, meta: torch.Tensor) -> torch.Tensor:
        if id(meta) not in self._materialized:  # Ties survive.
            self._materialized[id(meta)] = meta, materialize(meta)
        return self._materialized[id(meta)][1]

    def _mismatch(self, key: str, problem: str) -> None:
        self._differences.mismatches[key] = problem
