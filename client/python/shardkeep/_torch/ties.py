"""Finds the tensors of a state that are one tensor under two names."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

import torch

from shardkeep._state.shards import Layout, whole

_Tag = TypeVar("_Tag")


class Ties(Generic[_Tag]):
    """The tensors seen so far, each with a tag, by the address of their first element."""

    def __init__(self) -> None:
        # Nearly every address has one tensor. It gets no container of its own, since tens of
        # thousands of those would set off the garbage collector.
        self._first: dict[int, torch.Tensor | Layout] = {}
        self._first_tags: dict[int, _Tag] = {}
        self._others: dict[int, list[tuple[Layout, _Tag]]] = {}

    def add_if_first(self, address: int, tensor: torch.Tensor | Layout, tag: _Tag) -> bool:
        """Records a tensor, unless another starts at its address."""
        if address in self._first:
            return False
        self._first[address] = tensor
        self._first_tags[address] = tag
        return True

    def addresses(self) -> Iterable[int]:
        return self._first.keys()

    def find(self, layout: Layout) -> _Tag | None:
        """The tag of an earlier tensor with the same shards in the same memory, if there is one."""
        address = _address(layout.shards[0][1])
        if address not in self._first:
            return None
        first = self._first[address]
        first = first if isinstance(first, Layout) else whole(first)
        wanted = _identity(layout)
        for earlier, tag in (first, self._first_tags[address]), *self._others.get(address, ()):
            if _identity(earlier) == wanted:
                return tag
        return None

    def find_or_add(self, layout: Layout, tag: _Tag) -> _Tag | None:
        address = _address(layout.shards[0][1])
        if self.add_if_first(address, layout, tag):
            return None
        if (earlier := self.find(layout)) is None:
            self._others.setdefault(address, []).append((layout, tag))
        return earlier


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() or id(tensor)  # A wrapper subclass has no memory of its own.


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal for two local tensors if they show the same memory in the same way."""
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, _address(tensor), view


def _identity(layout: Layout) -> object:
    return tuple(layout.shape), [(offsets, identity_of(t)) for offsets, t in layout.shards]
