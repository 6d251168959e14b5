"""A stored state with its nesting and values, but with placeholders for its tensors."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from shardkeep import _core
from shardkeep._errors import DataLossError, InvalidArgumentError, UnsafeValueError
from shardkeep._numpy.memory import numpy_dtype
from shardkeep._pickles.files import unsafe
from shardkeep._pickles.source import Progress
from shardkeep._state import values
from shardkeep._state.flatten import Leaf, children, is_container
from shardkeep._state.nesting import unflatten
from shardkeep._torch.memory import torch_dtype

# Takes a tensor's index in the list asked for, then a box's offsets, sizes and row-major bytes.
Consume: TypeAlias = Callable[[int, list[int], list[int], bytearray], None]


class Outline:
    """What an export writes.

    Attributes:
        state: Each stored tensor in it is a meta tensor, and tied keys share one. A per-rank entry
            of several ranks is a dict from rank to copy.
        files: The attached files.
    """

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        options: _core.ExportOptions,
        allow_pickle: bool,
        timeout: float,
    ) -> None:
        self._checkpoint = checkpoint
        self._allow_pickle = allow_pickle
        self._timeout = timeout
        self._placeholders: dict[tuple[str, int | None], torch.Tensor] = {}
        self._stored: dict[int, tuple[_core.StoredEntry, int]] = {}  # By a placeholder's id.
        self.left_out: dict[str, str] = {}

        copies: dict[str, list[_core.StoredEntry]] = {}
        for entry in checkpoint.entries():
            copies.setdefault(entry.key, []).append(entry)
        lowest = {key: min(group, key=lambda e: e.owner or 0) for key, group in copies.items()}
        self.files = [entry for entry in lowest.values() if entry.is_file]
        selected, self.notes = _core.select(list(lowest.values()), options)

        several_ranks = checkpoint.info().world_size > 1
        by_rank = {key for key, _, _ in selected if several_ranks and lowest[key].per_rank}
        wanted = [
            (entry, dtype if entry.dtype == lowest[key].dtype else entry.dtype)
            for key, _, dtype in selected
            for entry in (copies[key] if key in by_rank else [lowest[key]])
        ]
        nodes = self._nodes(wanted)
        kept: list[Leaf] = []
        stripped: list[Leaf] = []
        for key, new_key, _ in selected:
            if key not in self.left_out:
                node = nodes[key] if key in by_rank else nodes[key][lowest[key].owner]
                (kept if new_key == key else stripped).append((key, lowest[key].nesting, node))
        self.state = _merge(_strip(unflatten(stripped), options.strip_prefix), unflatten(kept))

    def is_placeholder(self, node: object) -> bool:
        return id(node) in self._stored

    def stream(
        self, placeholders: Sequence[torch.Tensor], consume: Consume, progress: Progress | None
    ) -> None:
        """Passes on the tensors in order, in boxes of bounded size. An empty one has no boxes."""
        items = [self._stored[id(placeholder)] for placeholder in placeholders]
        self.notes += _core.stream(self._checkpoint, items, consume, self._timeout, progress)

    def read_bytes(self, entries: Sequence[_core.StoredEntry]) -> list[bytes]:
        """The contents of values or files."""
        parts: list[list[bytearray]] = [[] for _ in entries]

        def keep(index: int, _offsets: list[int], _sizes: list[int], data: bytearray) -> None:
            parts[index].append(data)

        items = [(entry, entry.dtype) for entry in entries]
        _core.stream(self._checkpoint, items, keep, self._timeout, None)
        return [b"".join(data) for data in parts]

    def _nodes(self, wanted: list[tuple[_core.StoredEntry, int]]) -> dict[str, dict[Any, Any]]:
        """The placeholders and decoded values, by key and then by owner."""
        encoded = iter(self.read_bytes([entry for entry, _ in wanted if not _is_streamed(entry)]))
        nodes: dict[str, dict[Any, Any]] = {}
        for entry, dtype in wanted:
            if not entry.is_tensor:
                node = self._decode(entry.key, next(encoded))
            elif not _is_streamed(entry):
                data = bytearray(next(encoded))
                node = np.frombuffer(data, numpy_dtype(entry.dtype)).reshape(entry.shape)
            elif _survives_torch_save(torch_dtype(dtype)):
                node = self._placeholder(entry, dtype)
            else:
                self.left_out[entry.key] = f"torch.save cannot hold a plain {torch_dtype(dtype)}"
                continue
            nodes.setdefault(entry.key, {})[entry.owner] = node
        return nodes

    def _placeholder(self, entry: _core.StoredEntry, dtype: int) -> torch.Tensor:
        group = (entry.tied_to or entry.key, entry.owner)
        if group not in self._placeholders:
            placeholder = torch.empty(entry.shape, dtype=torch_dtype(dtype), device="meta")
            self._placeholders[group] = placeholder
            self._stored[id(placeholder)] = (entry, dtype)
        return self._placeholders[group]

    def _decode(self, key: str, data: bytes) -> Any:
        try:
            return values.decode(key, data, allow_pickle=self._allow_pickle)
        except UnsafeValueError as error:
            raise unsafe(repr(key), "or leave it out by selecting keys") from error
        except DataLossError:  # It passed its digest, so another kind of client encoded it.
            self.notes.append(f"{key!r} is not a Python value, so it was written as bytes")
            return data


def _is_streamed(entry: _core.StoredEntry) -> bool:
    """An unsharded NumPy array stays one, since it may be part of a random generator's state."""
    return entry.is_tensor and not (entry.from_numpy and (entry.may_differ or entry.per_rank))


@functools.cache
def _survives_torch_save(dtype: torch.dtype) -> bool:
    if str(dtype).startswith("torch.q"):  # The scales are not stored.
        return False
    try:
        torch.save(torch.empty(1, dtype=dtype), io.BytesIO())
    except KeyError:
        return False
    return True


def _strip(node: Any, prefix: str) -> dict[Any, Any]:
    """Removes `prefix` from the dotted paths under `node`, lifting out what it leads through."""
    result: dict[Any, Any] = {}
    for name, child in children(node):
        if not prefix:
            result[name] = child
        elif prefix.startswith(f"{name}.") and is_container(child):
            result = _merge(result, _strip(child, prefix.removeprefix(f"{name}.")))
        elif str(name).startswith(prefix):
            result = _merge(result, {str(name).removeprefix(prefix): child})
    return result


def _merge(into: dict[Any, Any], more: dict[Any, Any]) -> dict[Any, Any]:
    for name, child in more.items():
        if into.setdefault(name, child) is not child:
            raise InvalidArgumentError(f"without the prefix, two things would be named {name!r}")
    return into
