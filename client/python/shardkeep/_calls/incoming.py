"""Collects what one rank wants of an open checkpoint, then transfers it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _core
from shardkeep._core import StoredEntry
from shardkeep._errors import StateMismatchError, first_few, invalid
from shardkeep._state import values
from shardkeep._torch.casts import can_convert
from shardkeep._torch.memory import (
    Copier,
    SideStreams,
    address_of,
    dtype_number,
    is_wrapper,
    ordinary_address,
    torch_dtype,
)
from shardkeep._torch.shards import Layout
from shardkeep._torch.ties import Ties


class Incoming:
    """One load. No destination is touched until `transfer`, which first reports every mismatch."""

    def __init__(self, checkpoint: _core.Checkpoint, timeout: float, allow_pickle: bool) -> None:
        self.info = checkpoint.info()
        self.entries = checkpoint.entries()
        self.cast_keys: list[str] = []
        self.received_bytes = 0
        self.decode: Callable[[str, bytes], Any] = functools.partial(
            values.decode, allow_pickle=allow_pickle
        )
        self._checkpoint = checkpoint
        self._timeout = timeout
        self._mismatches: dict[str, str] = {}
        self._streams = SideStreams()
        self._targets = _core.LoadTargets()
        self._destinations: list[torch.Tensor] = []
        self._ties = Ties[StoredEntry]()
        self._wanted_values: list[tuple[StoredEntry, list[Any]]] = []
        self._whole_tensors: dict[tuple[str, int | None], torch.Tensor] = {}
        self._afterwards: list[Callable[[], object]] = []

    def close(self) -> None:
        self._checkpoint.close()

    def mismatch(self, key: str, problem: str) -> None:
        self._mismatches[key] = problem

    def fill_if_ordinary(self, entry: StoredEntry, node: Any) -> bool:
        """The short cut for a whole, untied tensor that is just as it was stored."""
        address = ordinary_address(node)
        if not (address and entry.is_tensor_of(dtype_number(node.dtype), node.shape)):
            return False
        if not self._ties.add_if_first(address, node, entry):
            return False
        self._destinations.append(node)
        self._targets.add_whole(entry, address)
        return True

    def fill(self, entry: StoredEntry, layout: Layout, *, cast: bool = False) -> None:
        """Asks for a stored tensor's elements in the shards of `layout`."""
        key, stored_dtype = entry.key, torch_dtype(entry.dtype)
        dtype, shape, shards = layout
        if entry.shape != shape:
            return self.mismatch(key, f"has shape {list(entry.shape)}, not {list(shape)}")
        if stored_dtype != dtype:
            possible = can_convert(stored_dtype, dtype)
            if not (cast and possible):
                hint = " (cast=True converts it)" if possible else ""
                return self.mismatch(key, f"is {stored_dtype}, not {dtype}{hint}")
            self.cast_keys.append(key)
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
        if not local.is_contiguous() and _overlaps_itself(sizes, strides):
            raise invalid(entry.key, "has elements that share memory, so it cannot be filled")
        self._destinations.append(local)
        if address and local.dtype == stored_dtype:
            self._targets.add(entry, offsets, sizes, address, strides)
        else:
            copier = Copier(entry.key, local, stored_dtype, self._streams)
            self._targets.add_delivered(entry, offsets, sizes, copier.deliver)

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
                    self.mismatch(
                        entry.key, f"differs from {earlier.key!r}, yet they are tied here"
                    )

        self._afterwards.append(compare)

    def fetch(self, entry: StoredEntry) -> Callable[[], Any]:
        """Asks for a whole entry as a new object, which the result gives after the transfer."""
        if not entry.is_tensor:
            slot: list[Any] = []
            self._wanted_values.append((entry, slot))
            return slot.pop
        origin = (entry.tied_to or entry.key, entry.owner)
        tensor = self._whole_tensors.get(origin)
        if tensor is None:
            tensor = torch.empty(entry.shape, dtype=torch_dtype(entry.dtype), device="cpu")
            self._whole_tensors[origin] = tensor
            if address := tensor.data_ptr():
                self._targets.add_whole(entry, address)
        return lambda: tensor

    def read_bytes(self, entries: list[StoredEntry]) -> list[bytes]:
        """Reads values or files at once, undecoded."""
        targets = _core.LoadTargets()
        buffers = [bytearray(entry.shape[0]) for entry in entries]
        for entry, buffer in zip(entries, buffers, strict=True):
            if buffer:
                address = torch.frombuffer(buffer, dtype=torch.uint8).data_ptr()
                targets.add_whole(entry, address)
        self._load(targets)
        return [bytes(buffer) for buffer in buffers]

    def read_values(self, entries: list[StoredEntry]) -> list[Any]:
        return [
            self.decode(entry.key, data)
            for entry, data in zip(entries, self.read_bytes(entries), strict=True)
        ]

    def transfer(self) -> None:
        """Fetches what was asked for since the last transfer."""
        self.raise_mismatches()
        # Values first, so that one that is refused leaves the tensors as they were.
        values = self.read_values([entry for entry, _ in self._wanted_values])
        for (_, slot), value in zip(self._wanted_values, values, strict=True):
            slot.append(value)
        # Autograd cannot see writes by address, and would trust what it saved before them.
        torch.autograd.graph.increment_version(self._destinations)
        self._streams.follow_caller()
        self._load(self._targets)
        with torch.no_grad():
            for step in self._afterwards:
                step()
        self.raise_mismatches()
        self._targets = _core.LoadTargets()
        self._destinations, self._wanted_values, self._afterwards = [], [], []
        self._ties = Ties()

    def _load(self, targets: _core.LoadTargets) -> None:
        if len(targets):
            self.received_bytes += self._checkpoint.load(targets, self._timeout)

    def raise_mismatches(self) -> None:
        if self._mismatches:
            problems = [f"{key!r} {problem}" for key, problem in self._mismatches.items()]
            raise StateMismatchError(
                f"{self.info.name} does not fit the state: {first_few(problems, '; ')}",
                reason="state_mismatch",
                keys=self._mismatches,
            )


def _overlaps_itself(sizes: torch.Size, strides: tuple[int, ...]) -> bool:
    """Whether some dimension steps into the span of the finer ones, as in `expand` or `unfold`."""
    span = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False
