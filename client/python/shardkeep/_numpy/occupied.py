"""Tells whether an array shares memory with something that a load is already filling."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardkeep._numpy.memory import Array, address_of


class _Span(NamedTuple):
    start: int
    end: int
    arrays: list[Array]


class Occupied:
    def __init__(self) -> None:
        self._spans: list[_Span] = []  # In order. None overlaps another.

    def add(self, array: Array) -> None:
        start, end = _bounds(array)
        near = self._near(start, end)
        spans = [*self._spans[near], _Span(start, end, [array])]
        arrays = [it for span in spans for it in span.arrays]
        self._spans[near] = [
            _Span(min(it.start for it in spans), max(it.end for it in spans), arrays)
        ]

    def overlaps(self, array: Array, foreign_addresses: Sequence[int]) -> bool:
        """`foreign_addresses` ascend, and are where other frameworks' arrays start."""
        spans = self._spans[self._near(*_bounds(array))]
        if any(np.shares_memory(array, it) for span in spans for it in span.arrays):
            return True
        whole = array.base if isinstance(array.base, np.ndarray) else array
        start, end = _bounds(whole)
        return bisect.bisect_left(foreign_addresses, start) < bisect.bisect_left(
            foreign_addresses, end
        )

    def _near(self, start: int, end: int) -> slice:
        return slice(
            bisect.bisect_right(self._spans, start, key=lambda it: it.end),
            bisect.bisect_left(self._spans, end, key=lambda it: it.start),
        )


def _bounds(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first = address_of(array)
    below, above = sum(min(it, 0) for it in reaches), sum(max(it, 0) for it in reaches)
    return first + below, first + above + array.itemsize
