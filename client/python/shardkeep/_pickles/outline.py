"""A stored state with its nesting and values, but with placeholders for its tensors."""

import functools
import io
from collections.abc import Callable, Hashable, Sequence
from typing import IO, Any, TypeAlias

import numpy as np
import torch

from shardkeep import _core
from shardkeep._errors import DataLossError, UnsafeValueError
from shardkeep._numpy.memory import numpy_dtype
from shardkeep._pickles import stripping
from shardkeep._pickles.files import unsafe
from shardkeep._pickles.libraries import import_for_form
from shardkeep._pickles.source import Progress
from shardkeep._state import packed, values
from shardkeep._state.flatten import Leaf
from shardkeep._state.metadata import is_metadata
from shardkeep._state.nesting import dotted, path_of, unflatten
from shardkeep._state.packed import Packed
from shardkeep._torch.memory import torch_dtype
from shardkeep._torch.subclasses import FORM

# Takes a tensor's index in the list asked for, then a box's offsets, sizes and row-major bytes.
Consume: TypeAlias = Callable[[int, list[int], list[int], bytearray], None]

_MAX_CONFIG_BYTES = 64 << 20


class Outline:
    """What an export writes.

    Attributes:
        state: Each stored tensor in it is a plain meta tensor, and tied keys share one. A
            per-rank entry of several ranks is a dict from rank to copy.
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
        self._options = options
        self._placeholders: dict[Hashable, torch.Tensor] = {}
        self._stored: dict[int, tuple[_core.StoredEntry, int]] = {}  # By a placeholder's id.
        self.left_out: dict[str, str] = {}

        self._copies: dict[str, list[_core.StoredEntry]] = {}
        for entry in checkpoint.entries():
            self._copies.setdefault(entry.key, []).append(entry)
        self._lowest = {
            key: min(group, key=lambda e: e.owner or 0) for key, group in self._copies.items()
        }
        self.files = [entry for entry in self._lowest.values() if entry.is_file]
        selected, self.notes = _core.select(list(self._lowest.values()), options.select)
        dtypes = {key: dtype for key, _, dtype in selected if not self._is_metadata(key)}
        stripped, kept = self._leaves(dtypes)
        lifted = stripping.strip(self._unflatten(stripped), options.select.strip_prefix)
        self.state = stripping.merge(lifted, self._unflatten(kept))

    def is_placeholder(self, node: object) -> bool:
        return id(node) in self._stored

    def subclass_of(self, placeholder: torch.Tensor) -> Packed | None:
        """The entries of a tensor subclass, which is read whole and cannot be streamed."""
        entry, _ = self._stored[id(placeholder)]
        return entry if isinstance(entry, Packed) else None

    def stream(
        self, placeholders: Sequence[torch.Tensor], consume: Consume, progress: Progress | None
    ) -> None:
        """Passes on the tensors in order, in boxes of bounded size. An empty one has no boxes."""
        items = [self._stored[id(placeholder)] for placeholder in placeholders]
        self.notes += _core.stream(self._checkpoint, items, consume, self._timeout, progress)

    def copy_file(self, entry: _core.StoredEntry, file: IO[bytes]) -> None:
        """Writes an attached file of any size. A configuration gets the weights' real dtype."""
        if entry.key == "config.json" and entry.shape[0] <= _MAX_CONFIG_BYTES:
            (config,) = self._read_bytes([entry])
            config, notes = _core.correct_config(config, list(self._lowest.values()), self._options)
            self.notes += notes
            file.write(config)
            return

        def write(_index: int, _offsets: list[int], _sizes: list[int], data: bytearray) -> None:
            file.write(data)

        _core.stream(self._checkpoint, [(entry, entry.dtype)], write, self._timeout, None)

    def _leaves(self, dtypes: dict[str, int]) -> tuple[list[Leaf], list[Leaf]]:
        """The leaves whose keys start with the prefix to strip, and the others."""
        entries = packed.gather([self._lowest[key] for key in dtypes], self._read_parts)
        several_ranks = self._checkpoint.info().world_size > 1
        by_rank = {entry.key for entry in entries if several_ranks and entry.per_rank}
        nodes = self._nodes(
            [
                (
                    copy,
                    dtypes.get(copy.key, copy.dtype) if copy.dtype == entry.dtype else copy.dtype,
                )
                for entry in entries
                for copy in (self._copies[entry.key] if entry.key in by_rank else [entry])
            ]
        )
        prefix = self._options.select.strip_prefix
        stripped: list[Leaf] = []
        kept: list[Leaf] = []
        for entry in entries:
            if (key := entry.key) not in self.left_out:
                node = nodes[key] if key in by_rank else nodes[key][entry.owner]
                is_stripped = prefix and key.startswith(prefix) and key != prefix
                (stripped if is_stripped else kept).append((key, entry.nesting, node))
        return stripped, kept

    def _is_metadata(self, key: str) -> bool:
        return is_metadata(key) and not self._lowest[key].is_tensor

    def _unflatten(self, leaves: list[Leaf]) -> dict[Any, Any]:
        """A dict's `_metadata` goes wherever any of its items do, whatever keys were selected."""

        @functools.cache
        def has_any(prefix: str) -> bool:
            return any(key.startswith(prefix) for key, _, _ in leaves)

        stored = [self._lowest[key] for key in self._lowest if self._is_metadata(key)]
        wanted = [it for it in stored if has_any(dotted((*path_of(it.key, it.nesting)[:-1], "")))]
        versions = [
            (entry.key, entry.nesting, self._decode(entry.key, data))
            for entry, data in zip(wanted, self._read_bytes(wanted), strict=True)
        ]
        return unflatten(leaves + versions)

    def _read_bytes(self, entries: Sequence[_core.StoredEntry]) -> list[bytes]:
        parts: list[list[bytearray]] = [[] for _ in entries]

        def keep(index: int, _offsets: list[int], _sizes: list[int], data: bytearray) -> None:
            parts[index].append(data)

        items = [(entry, entry.dtype) for entry in entries]
        _core.stream(self._checkpoint, items, keep, self._timeout, None)
        return [b"".join(data) for data in parts]

    def _read_parts(self, entries: list[_core.StoredEntry]) -> list[Any]:
        """The inner tensors of a subclass, and the values that describe it."""
        encoded = iter(self._read_bytes([entry for entry in entries if not entry.is_tensor]))
        targets, parts = _core.LoadTargets(), []
        for entry in entries:
            if entry.is_tensor:
                part: Any = torch.empty(entry.shape, dtype=torch_dtype(entry.dtype), device="cpu")
                if part.numel():
                    targets.add_whole(entry, part.data_ptr())
            else:
                part = self._decode(entry.key, next(encoded))
                if entry.key.endswith(FORM):
                    import_for_form(part, self._allow_pickle)
            parts.append(part)
        if len(targets):
            self._checkpoint.load(targets, self._timeout)
        return parts

    def _nodes(self, wanted: list[tuple[_core.StoredEntry, int]]) -> dict[str, dict[Any, Any]]:
        """The placeholders and decoded values, by key and then by owner."""
        encoded = iter(self._read_bytes([entry for entry, _ in wanted if not _is_streamed(entry)]))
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
        parts = list(entry.parts.values()) if isinstance(entry, Packed) else [entry]
        group = (tuple(it.tied_to or it.key for it in parts if it.is_tensor), entry.owner)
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
