"""Writes a folder that stock `dcp.load` reads, and reshards, a bounded chunk at a time."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from shardkeep._errors import InvalidArgumentError
from shardkeep._pickles.dcp_metadata import METADATA_FILE
from shardkeep._pickles.outline import Outline
from shardkeep._pickles.source import Progress
from shardkeep._state import values
from shardkeep._torch.subclass_loads import read_box, whole_box
from shardkeep._torch.subclasses import boxes_in

_DATA_FILE = "__0_0.distcp"


def file_names(outline: Outline, _folder: Path) -> list[str]:
    """In the order to publish them."""
    return [*(entry.key for entry in outline.files), _DATA_FILE, METADATA_FILE]


def write(outline: Outline, files: dict[str, Path], progress: Progress | None) -> None:
    for entry in outline.files:
        with files[entry.key].open("xb") as file:
            outline.copy_file(entry, file)
    try:  # DCP's own flattening gives the keys that dcp.load will ask for.
        leaves, paths = flatten_state_dict(outline.state)
    except ValueError as error:
        raise InvalidArgumentError(f"DCP cannot hold this state: {error}") from error
    outline.left_out.update(dict.fromkeys(_empty_dicts(outline.state), "DCP drops an empty dict"))

    with files[_DATA_FILE].open("xb") as file:
        writer = _Writer(file, outline)
        writer.write_leaves(leaves, progress)
    metadata = dcp.Metadata(
        state_dict_metadata={key: writer.described[key] for key in leaves},
        planner_data=paths,
        storage_data=writer.places,
        storage_meta=dcp.StorageMeta(),
        version=CURRENT_DCP_VERSION,
    )
    files[METADATA_FILE].write_bytes(pickle.dumps(metadata))


def _empty_dicts(node: Any, prefix: str = "") -> list[str]:
    if isinstance(node, Mapping) and not node:
        return [prefix.removesuffix(".")] if prefix else []
    items = node.items() if isinstance(node, Mapping) else enumerate(node)
    return [
        key
        for name, child in items
        if isinstance(child, Mapping | list)
        for key in _empty_dicts(child, f"{prefix}{name}.")
    ]


class _Writer:
    def __init__(self, file: IO[bytes], outline: Outline) -> None:
        self._file = file
        self._outline = outline
        self.described: dict[str, Any] = {}
        self.places: dict[dcp.MetadataIndex, _StorageInfo] = {}

    def write_leaves(self, leaves: dict[str, Any], progress: Progress | None) -> None:
        keys_of: dict[int, list[str]] = {}  # Tied keys point at the same chunks.
        for key, leaf in leaves.items():
            if not self._outline.is_placeholder(leaf):
                self.described[key] = dcp.BytesStorageMetadata()
                self.places[dcp.MetadataIndex(key)] = self._append(self._filled(leaf))
                continue
            properties = dcp.TensorProperties(dtype=leaf.dtype)
            self.described[key] = dcp.TensorStorageMetadata(properties, leaf.shape, chunks=[])
            keys_of.setdefault(id(leaf), []).append(key)
            if leaf.numel() == 0:
                self._add_chunk([key], [0] * leaf.ndim, torch.empty_like(leaf, device="cpu"))

        groups = []
        for keys in keys_of.values():
            if entry := self._outline.subclass_of(leaves[keys[0]]):
                # In the shards that were saved: a subclass may not allow any others.
                for box in boxes_in(list(entry.parts), entry.shape):
                    self._add_chunk(keys, list(box[0]), read_box(entry, box))
            else:
                groups.append(keys)
        placeholders = [leaves[keys[0]] for keys in groups]

        def add(index: int, offsets: list[int], sizes: list[int], data: bytearray) -> None:
            chunk = torch.frombuffer(data, dtype=placeholders[index].dtype).view(sizes)
            self._add_chunk(groups[index], offsets, chunk)

        self._outline.stream(placeholders, add, progress)

    def _add_chunk(self, keys: list[str], offsets: list[int], chunk: torch.Tensor) -> None:
        place = self._append(chunk)
        for key in keys:
            box = dcp.ChunkStorageMetadata(offsets=torch.Size(offsets), sizes=chunk.shape)
            self.described[key].chunks.append(box)
            self.places[dcp.MetadataIndex(key, offsets)] = place

    def _append(self, item: Any) -> _StorageInfo:
        start = self._file.tell()
        if isinstance(item, values.PlannerBytes):
            self._file.write(item)
        else:  # By way of a buffer, because torch.save hides why a write failed.
            buffer = io.BytesIO()
            torch.save(item, buffer)
            self._file.write(buffer.getbuffer())
        return _StorageInfo(_DATA_FILE, start, self._file.tell() - start)

    def _filled(self, node: Any) -> Any:
        """`node` with real tensors in it. DCP pickles a tuple whole, whatever it holds."""
        if self._outline.is_placeholder(node):
            if entry := self._outline.subclass_of(node):
                return read_box(entry, whole_box(entry))
            data = bytearray()
            self._outline.stream([node], lambda _i, _o, _s, part: data.extend(part), None)
            if not data:
                return torch.empty_like(node, device="cpu")
            return torch.frombuffer(data, dtype=node.dtype).view(node.shape)
        if type(node) in (list, tuple):
            return type(node)(map(self._filled, node))
        if isinstance(node, dict):
            node.update({name: self._filled(child) for name, child in node.items()})
        return node
