"""Gives a checkpoint's tensors one after another, a batch ahead of their taker."""

import contextlib
import copy
import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._calls.incoming import Incoming
from shardkeep._core import StoredEntry
from shardkeep._state import frameworks
from shardkeep._state.packed import Packed

BATCH_BYTES = 64 << 20


class _Wanted(NamedTuple):
    entry: StoredEntry
    key: str
    dtype: int


def tensors(incoming: Incoming, options: _core.SelectOptions) -> Iterator[tuple[str, Any]]:
    """Checks the options now. The result closes `incoming` when it ends or is dropped."""
    stream = _stream(incoming, options)
    next(stream)
    return stream


def _stream(incoming: Incoming, options: _core.SelectOptions) -> Generator[Any, None, None]:
    with contextlib.closing(incoming), ThreadPoolExecutor(1, "shardkeep-prefetch") as ahead:
        entries = {entry.key: entry for entry in incoming.entries if entry.is_tensor}
        selected, _ = _core.select(list(entries.values()), options)
        wanted = [_Wanted(entries[stored], key, dtype) for stored, key, dtype in selected]
        loads = (ahead.submit(_load, incoming, batch) for batch in _batches(wanted))
        coming = next(loads, None)
        yield None
        while coming:
            ready, coming = coming.result(), next(loads, None)
            while ready:
                yield ready.pop()  # So that each is freed as soon as its taker lets go.


def _batches(wanted: list[_Wanted]) -> Iterator[list[_Wanted]]:
    batch: list[_Wanted] = []
    batch_bytes = 0
    for it in wanted:
        size_bytes = math.prod(it.entry.shape) * _core.dtype_bytes(it.entry.dtype)
        if batch and batch_bytes + size_bytes > BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(it)
        batch_bytes += size_bytes
    if batch:
        yield batch


def _load(incoming: Incoming, batch: list[_Wanted]) -> list[tuple[str, Any]]:
    """The batch's tensors, last first."""
    arrays = incoming.read_now([it.entry for it in batch])
    # Tied tensors come as one, but a taker may change each of them in place.
    firsts = {id(array): i for i, array in reversed(list(enumerate(arrays)))}
    arrays = [it if firsts[id(it)] == i else copy.deepcopy(it) for i, it in enumerate(arrays)]
    return [(it.key, _converted(it, arrays.pop())) for it in reversed(batch)]


def _converted(wanted: _Wanted, array: Any) -> Any:
    if wanted.dtype == wanted.entry.dtype or isinstance(wanted.entry, Packed):
        return array
    return frameworks.for_new_array(wanted.entry).convert(wanted.entry.key, array, wanted.dtype)
