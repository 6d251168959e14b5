"""Tells a load where to put the elements of its tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardkeep._core import LoadTargets, StoredEntry
from shardkeep._errors import invalid
from shardkeep._state.frameworks import Differences, Taken, Targets
from shardkeep._state.packed import Packed
from shardkeep._state.shards import Layout, overlaps_itself, whole
from shardkeep._torch.casts import can_convert
from shardkeep._torch.layouts import (
    PLAIN_TENSORS,
    device_for,
    is_dense,
    is_meta,
    layout_of,
    materialize,
    with_local,
)
from shardkeep._torch.memory import (
    ORDINARY_DTYPES,
    Copier,
    SideStreams,
    address_of,
    is_wrapper,
    on_cpu,
    ordinary_address,
    same_bits,
    torch_dtype,
)
from shardkeep._torch.subclass_joins import dense
from shardkeep._torch.subclass_loads import is_alike, matching_parts, read_box, whole_box
from shardkeep._torch.subclasses import Box, has_inner_tensors, mapped, plain_parts, unwrapped
from shardkeep._torch.ties import Ties


class TensorTargets(Targets):
    def __init__(self, wanted: LoadTargets, differences: Differences) -> None:
        super().__init__(wanted, differences)
        self._streams = SideStreams()
        self._destinations: list[torch.Tensor] = []
        self._ties = Ties[StoredEntry]()
        self._replaced: dict[int, tuple[object, torch.Tensor]] = {}  # By the old tensor's id.
        self._empty: dict[int, object] = {}  # The tensors with no elements here, by their ids.
        self._afterwards: list[Callable[[], object]] = []

    def fill(self, entry: StoredEntry, array: Any, cast: bool) -> Any:
        if self.fill_if_ordinary(entry, array):
            return array
        if not entry.is_tensor or not is_dense(array):
            self._mismatch(entry.key, "is a dense tensor on one side only")
            return array
        if isinstance(entry, Packed):
            return self._fill_packed(entry, array, cast)
        real = self._materialize(array, materialize) if is_meta(array) else array
        if layout := layout_of(entry.key, real):
            self.fill_layout(entry, layout, cast)
            if not layout.shards:
                self._empty[id(real)] = real
        return real

    def fill_if_free(self, entry: StoredEntry, array: Any, cast: bool, taken: Taken) -> Any:
        if self.fill_if_ordinary(entry, array):
            return array
        if not is_dense(array) or (isinstance(entry, Packed) and not has_inner_tensors(array)):
            return None
        if type(array) in PLAIN_TENSORS and array.numel() and not array.is_meta:
            earlier = self._ties.find(whole(array))
            if (earlier and not _are_tied(entry, earlier)) or overlaps_itself(
                array.shape, array.stride()
            ):
                return None
        return self.fill(entry, array, cast)

    def new_array(self, entry: StoredEntry, like: Any = None) -> Callable[[], Any]:
        device = device_for(like) if isinstance(like, torch.Tensor) else torch.device("cpu")
        if isinstance(entry, Packed):
            tensor = read_box(entry, whole_box(entry), device)
        else:
            tensor = torch.empty(entry.shape, dtype=torch_dtype(entry.dtype), device=device)
            if device.type != "cpu":
                self.fill_layout(entry, whole(tensor), cast=False)
            elif address := tensor.data_ptr():
                self._wanted.add_whole(entry, address)
        is_parameter = isinstance(like, torch.nn.Parameter) and tensor.is_floating_point()
        return (lambda: with_local(like, tensor)) if is_parameter else lambda: tensor

    def filled_as(self, array: Any) -> Any:
        if id(array) in self._replaced:
            return self._replaced[id(array)][1]
        layout = layout_of("", array) if is_dense(array) and not is_meta(array) else None
        if layout and not layout.shards:  # This rank holds none of it.
            return array if id(array) in self._empty else None
        return array if layout and self._ties.find(layout) else None

    def addresses(self) -> Iterable[int]:
        return self._ties.addresses()

    def begin(self) -> None:
        # Autograd cannot see writes by address, and would trust what it saved before them.
        torch.autograd.graph.increment_version(self._destinations)
        self._streams.follow_caller()

    def wait(self) -> None:
        self._streams.synchronize()  # A copy to a strided tensor ends in a kernel of its own.

    def finish(self) -> None:
        with torch.no_grad():
            for step in self._afterwards:
                step()

    def fill_if_ordinary(self, entry: StoredEntry, array: Any) -> bool:
        address = ordinary_address(array)
        if not (address and entry.is_tensor_of(ORDINARY_DTYPES[array.dtype], array.shape)):
            return False
        if entry.per_rank:  # Whose copy it is must be checked.
            return False
        if not self._ties.add_if_first(address, array, entry):
            return False
        self._destinations.append(array)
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

    def _fill_packed(self, entry: Packed, array: Any, cast: bool) -> Any:
        """A tensor that cannot become what was stored gives way to a new one, where it can."""
        layout = layout_of(entry.key, array)
        local = getattr(array, "_local_tensor", array)
        is_local = (
            layout
            and entry.shape == tuple(layout.shape)
            and all(it is local for _, it in layout.shards)
        )
        if not (layout and is_local and (is_meta(array) or has_inner_tensors(unwrapped(local)))):
            if layout:
                self.fill_layout(entry, layout, cast)
            return array
        if not layout.shards:
            return self._materialize(array, materialize) if is_meta(array) else array
        box = layout.shards[0][0], tuple(local.shape)
        if not is_meta(array):
            self._ties.find_or_add(layout, entry)
            if self._fill_inner(entry, box, local):
                return array
        new = read_box(entry, box, device_for(array))
        if is_meta(array) or not is_alike(new, local):
            return self._materialize(array, lambda old: with_local(old, new))
        self._afterwards.append(lambda: _copy(new, local))
        return array

    def _fill_packed_box(
        self, entry: Packed, offsets: tuple[int, ...], local: torch.Tensor
    ) -> None:
        box = offsets, tuple(local.shape)
        if not self._fill_inner(entry, box, local):
            new = read_box(entry, box)
            self._afterwards.append(lambda: _copy(new, local))

    def _fill_inner(self, entry: Packed, box: Box, local: torch.Tensor) -> bool:
        """Fills the inner tensors in place, if they are just like those that were stored."""
        parts = matching_parts(entry, box, local)
        for part_entry, part in parts or ():
            self.fill_layout(part_entry, whole(part), cast=False)
        return parts is not None

    def fill_box(self, entry: StoredEntry, offsets: tuple[int, ...], local: torch.Tensor) -> None:
        """Asks for the box at `offsets` in a non-empty tensor, converted to that tensor's dtype."""
        if isinstance(entry, Packed):
            return self._fill_packed_box(entry, offsets, local)
        if is_wrapper(local) and is_wrapper(local := unwrapped(local)):
            # Its slices need not be views, so it is filled in one go.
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
            holds_all_bits = local.dtype == stored_dtype or (
                local.itemsize > stored_dtype.itemsize and not local.is_complex()
            )
            fetch = copier.fetch if holds_all_bits else None
            self._wanted.add_delivered(entry, offsets, sizes, copier.deliver, fetch)

    def _fill_again(self, entry: StoredEntry, earlier: StoredEntry, layout: Layout) -> None:
        """Two keys lead to one destination. Unless they were saved tied, they may disagree."""
        if _are_tied(entry, earlier):
            return
        # They start as what the destination holds, which is what a delta builds on.
        copies = [
            on_cpu(dense(mapped(local, on_cpu))) if is_wrapper(local) else on_cpu(local)
            for _, local in layout.shards
        ]
        for (offsets, _), copy in zip(layout.shards, copies, strict=True):
            self.fill_box(entry, offsets, copy)

        def compare() -> None:
            for (_, local), copy in zip(layout.shards, copies, strict=True):
                if not same_bits(dense(mapped(local, on_cpu)), copy):
                    self._mismatch(
                        entry.key, f"differs from {earlier.key!r}, yet they are tied here"
                    )

        self._afterwards.append(compare)

    def _materialize(
        self, old: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        if id(old) not in self._replaced:  # Ties survive.
            self._replaced[id(old)] = old, make(old)
        return self._replaced[id(old)][1]

    def _mismatch(self, key: str, problem: str) -> None:
        self._differences.mismatches[key] = problem


def _are_tied(a: StoredEntry, b: StoredEntry) -> bool:
    return (a.tied_to or a.key) == (b.tied_to or b.key)


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copies a tensor subclass with no rounding if the two are alike, and else by its values."""
    if is_alike(source, target):
        for (_, new), (_, old) in zip(plain_parts(source), plain_parts(target), strict=True):
            old.detach().copy_(new)
    else:
        target.detach().copy_(source if type(source) is type(target) else dense(source))
