"""Imports a folder that DCP's FileSystemWriter wrote, keeping its chunks as the shards."""

import ctypes
import functools
import io
import math
import threading
from collections.abc import Iterable
from typing import Any

import torch

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError, UnsafeValueError, first_few, invalid
from shardkeep._pickles.archive_reader import Archive, MappedFile, load
from shardkeep._pickles.dcp_metadata import Item, Stored, read_items
from shardkeep._pickles.files import AS_FILES, FileRange, reading
from shardkeep._pickles.source import Source
from shardkeep._state import values
from shardkeep._state.nesting import dotted, nesting_of
from shardkeep._state.shards import Layout, LocalShardsContainer, wrap
from shardkeep._torch.layouts import PLAIN_TENSORS
from shardkeep._torch.memory import dtype_number
from shardkeep._torch.subclasses import has_inner_tensors


def describe(source: Source) -> None:
    items = read_items(source.model.path, source.allow_pickle, source.notes)
    _note_numbered_dicts(items.values(), source.notes)
    reader = _ChunkReader(source)
    # A tensor's chunks are spread over the files, so going by file maps each file only once.
    found: dict[Stored, Any] = {}
    for stored, key, sizes in sorted(
        (stored, key, sizes)
        for key, item in items.items()
        for (_, sizes), stored in item.chunks.items()
    ):
        with reading(f"{source.model.path / stored.file}: {key!r}"):
            found[stored] = reader.examine(key, items[key], sizes, stored)

    state = source.outgoing.state
    for key, item in items.items():
        nesting = nesting_of(key, item.path)
        if item.dtype is None:
            state.add_value(key, nesting, found[item.chunks[(), ()]], False)
        elif any(isinstance(found[it], torch.Tensor) for it in item.chunks.values()):
            source.outgoing.add_leaf(key, nesting, reader.as_subclass(key, item, found))
        else:
            state.add_tensor(key, nesting, dtype_number(item.dtype), item.shape, False)
            for (offsets, sizes), stored in item.chunks.items():
                if callable(found[stored]):
                    state.add_fetched_shard(offsets, sizes, found[stored])
                else:
                    _core.add_file_shard(state, offsets, sizes, *found[stored])
    for mapped in reader.holding_subclasses:
        _core.unmap(state, mapped.file, mapped.address)
    if reader.still_pickled:
        source.notes.append(
            "kept these values pickled, since their classes cannot be imported here: "
            + first_few(list(map(repr, reader.still_pickled)))
        )


def _note_numbered_dicts(items: Iterable[Item], notes: list[str]) -> None:
    """A scheduler or optimizer that is handed "3" for 3 ignores it without a word."""
    dicts = {
        repr(dotted(item.path[:depth])): None
        for item in items
        for depth, name in enumerate(item.path)
        if depth and isinstance(name, str) and name.isdecimal()
    }
    if dicts:
        notes.append(
            f"DCP stores every key as text, so the numbered keys in {first_few(list(dicts))} stay "
            "text, except where the state that loads them has them already"
        )


class _ChunkReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._open = functools.cache(lambda name: _core.InputFile(source.model.path / name))
        self._map = functools.lru_cache(maxsize=2)(MappedFile)
        # The client's streams work through neighbouring pieces, which may be in two chunks.
        self._decoded = functools.lru_cache(maxsize=2)(self._decode_chunk)
        self._decoding = threading.Lock()
        self.holding_subclasses: set[MappedFile] = set()
        self.still_pickled: list[str] = []

    def examine(self, key: str, item: Item, sizes: tuple[int, ...], stored: Stored) -> Any:
        """What there is to know of a value or a chunk before the save.

        For a value, that is its encoding. For a chunk, it is its file, offset and strides; or its
        fetch callback; or the chunk itself, if that is a tensor subclass.
        """
        data = self._range(stored)
        if not stored.transforms:
            archive = Archive(data)
            archive.check(self._source.on_checked)
        if item.dtype is None:
            return self._encode_value(key, stored)

        if not stored.transforms and archive.is_mappable():
            mapped = self._map(data.file)
            try:
                chunk = _checked(archive.unpickle(mapped), item.dtype, sizes)
            except UnsafeValueError:
                if not self._source.allow_pickle:
                    raise
                loaded = archive.unpickle_anything(self._map(data.file, writable=True))
                return _checked(loaded, item.dtype, sizes)
            if has_inner_tensors(chunk):
                self.holding_subclasses.add(mapped)
                return chunk
            if not chunk.is_conj() and not chunk.is_neg():
                return data.file, chunk.data_ptr() - mapped.address, chunk.stride()
        return functools.partial(self._fetch, (key, item.dtype, sizes, stored))

    def as_subclass(self, key: str, item: Item, found: dict[Stored, Any]) -> Any:
        """A tensor of which some chunks are subclasses. A quantizer may leave small ones plain."""
        assert item.dtype is not None
        shards = [
            (
                offsets,
                found[stored]
                if isinstance(found[stored], torch.Tensor)
                else self._decode_chunk(key, item.dtype, sizes, stored),
            )
            for (offsets, sizes), stored in item.chunks.items()
        ]
        if sum(chunk.numel() for _, chunk in shards) != math.prod(item.shape):
            where = self._source.model.path
            raise InvalidArgumentError(f"{where}: the chunks of {key!r} do not fill it")
        return wrap(LocalShardsContainer, Layout(item.dtype, item.shape, shards))

    def _encode_value(self, key: str, stored: Stored) -> bytes:
        try:
            return values.encode(key, self._decode(key, stored))
        except (ImportError, AttributeError):  # A class of Megatron's, say, which is not here.
            if stored.transforms or not self._source.allow_pickle:
                raise
            self.still_pickled.append(key)
            return values.TORCH_SAVE + self._range(stored).readall()

    def _range(self, stored: Stored) -> FileRange:
        return FileRange(self._open(stored.file), stored.offset, stored.length)

    def _decode(self, key: str, stored: Stored) -> Any:
        stream: Any = self._range(stored)
        where = f"{stream.file.path}: {key!r}"
        if stored.transforms:
            from torch.distributed.checkpoint._extension import ExtensionRegistry

            for transform in ExtensionRegistry().from_descriptor_list(stored.transforms):
                stream = transform.transform_from(stream)  # type: ignore[attr-defined]
        return load(where, io.BytesIO(stream.read()), allow_pickle=self._source.allow_pickle)

    def _decode_chunk(
        self, key: str, dtype: torch.dtype, sizes: tuple[int, ...], stored: Stored
    ) -> torch.Tensor:
        with reading(f"{self._open(stored.file).path}: {key!r}"):
            return _checked(self._decode(key, stored), dtype, sizes)

    def _fetch(self, chunk: Any, offsets: list[int], sizes: list[int], address: int) -> None:
        with self._decoding:
            tensor = self._decoded(*chunk)
        if has_inner_tensors(tensor):
            raise invalid(chunk[0], f"is a tensor subclass in a compressed chunk; {AS_FILES}")
        tensor = tensor.detach()
        region = tensor[tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))]
        dense = torch.empty(sizes, dtype=tensor.dtype).copy_(region)
        ctypes.memmove(address, dense.data_ptr(), dense.nbytes)


def _checked(chunk: Any, dtype: torch.dtype, sizes: tuple[int, ...]) -> torch.Tensor:
    is_known = type(chunk) in PLAIN_TENSORS or has_inner_tensors(chunk)
    if not is_known or chunk.layout != torch.strided:
        raise ValueError(f"expected a dense tensor, found a {type(chunk).__name__}")
    tensor: torch.Tensor = chunk
    if tensor.is_meta or tensor.is_quantized:
        raise ValueError("expected a dense tensor, found one that is quantized or has no data")
    if (tensor.dtype, tensor.shape) != (dtype, sizes):
        raise ValueError(
            f"the metadata says {dtype} {list(sizes)}, "
            f"but found {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor
