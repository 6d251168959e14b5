"""Reads DCP's `.metadata` without running code from it.

The file is a plain pickle of DCP's dataclasses. Here each of those classes is replaced by one that
only holds what the pickle gives it.
"""

import io
import math
import pickle
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError
from shardkeep._pickles.archive_reader import missing_from_torch
from shardkeep._pickles.files import reading, unsafe
from shardkeep._pickles.stand_ins import Inert
from shardkeep._state.nesting import dotted

METADATA_FILE = ".metadata"


class Stored(NamedTuple):
    """Where a chunk or a value lies."""

    file: str
    offset: int
    length: int
    transforms: tuple[str, ...]


class Item(NamedTuple):
    """A tensor or a value. A value has no dtype, and one chunk with no dimensions."""

    path: tuple[Hashable, ...]
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    # By offsets and sizes. None is empty.
    chunks: dict[tuple[tuple[int, ...], tuple[int, ...]], Stored]


# Megatron adds classes of its own, and DCP's plans.
_INERT_PACKAGES = (
    "torch.distributed.checkpoint.",
    "torch.distributed._shard.sharded_tensor.metadata.",  # Where older releases kept some.
    "megatron.core.dist_checkpointing.",
    "pathlib.",
)
_GET_LAYOUT = ("torch.serialization", "_get_layout")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: _core.InputFile, allow_pickle: bool) -> None:
        super().__init__(io.BytesIO(file.read(0, file.size)))
        self._path = file.path
        self._allow_pickle = allow_pickle

    def find_class(self, module: str, name: str) -> Any:
        # A dotted name would reach whatever the module imports, for whoever loads an export.
        is_inert = f"{module}.".startswith(_INERT_PACKAGES) and "." not in name
        if is_inert or (module, name) == _GET_LAYOUT:
            return Inert
        found = vars(torch).get(name) if module == "torch" else None
        if found is torch.Size or isinstance(found, torch.dtype):
            return found
        if module == "torch" and found is None and "." not in name:
            raise missing_from_torch(self._path, name)
        if not self._allow_pickle:
            raise unsafe(self._path, f"it names {module}.{name}")
        return super().find_class(module, name)


def read_items(folder: Path, allow_pickle: bool, notes: list[str]) -> dict[str, Item]:
    """The checkpoint's tensors and values, by key."""
    if (folder / METADATA_FILE).exists():
        return _read_file(folder / METADATA_FILE, allow_pickle)

    # With use_collectives=False, each rank describes only what it holds.
    paths = sorted(folder.glob(f"__*{METADATA_FILE}"), key=lambda path: (len(path.name), path.name))
    if not paths:
        raise InvalidArgumentError(f"{folder}: has no {METADATA_FILE}, so its save never finished")
    _check_every_rank_finished(folder)
    notes.append(
        f"merged what {len(paths)} ranks saved separately, "
        "taking the lowest rank's copy of anything that several hold"
    )
    merged: dict[str, Item] = {}
    for path in paths:
        for key, item in _read_file(path, allow_pickle).items():
            first = merged.setdefault(key, item)
            if (first.dtype, first.shape) != (item.dtype, item.shape):
                raise InvalidArgumentError(
                    f"{path}: ranks disagree on the dtype or shape of {key!r}"
                )
            for box, stored in item.chunks.items():
                first.chunks.setdefault(box, stored)
    return merged


def _check_every_rank_finished(folder: Path) -> None:
    """A pipeline stage that is absent would leave no gap in any tensor."""
    names = {path.name for path in folder.iterdir()}
    found = (re.fullmatch(r"__(\d+)(\.metadata|_\d+\.distcp)", name) for name in names)
    for rank in range(max((int(match[1]) for match in found if match), default=-1) + 1):
        if (name := f"__{rank}{METADATA_FILE}") not in names:
            raise InvalidArgumentError(f"{folder}: has no {name}, so rank {rank} never finished")


def _read_file(path: Path, allow_pickle: bool) -> dict[str, Item]:
    file = _core.InputFile(path)
    with reading(path):
        metadata = _Unpickler(file, allow_pickle).load().state
        places = {
            (index.state["fqn"], tuple(index.state.get("offset") or ())): _stored(path, info.state)
            for index, info in metadata["storage_data"].items()
        }
        paths = metadata.get("planner_data")
        return {
            key: _item(key, described.state, paths if isinstance(paths, dict) else {}, places)
            for key, described in metadata["state_dict_metadata"].items()
        }


def _stored(path: Path, info: dict[str, Any]) -> Stored:
    try:
        _core.validate_file_name(info["relative_path"])
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    transforms = tuple(info.get("transform_descriptors") or ())
    return Stored(info["relative_path"], info["offset"], info["length"], transforms)


def _item(
    key: str,
    fields: dict[str, Any] | None,
    paths: dict[str, Any],
    places: dict[tuple[str, tuple[int, ...]], Stored],
) -> Item:
    def place(offsets: tuple[int, ...]) -> Stored:
        if (key, offsets) not in places:
            raise ValueError(f"it does not say where the chunk of {key!r} at {list(offsets)} is")
        return places[key, offsets]

    path = paths.get(key)
    if not isinstance(path, tuple) or dotted(path) != key:  # A custom planner's data.
        path = (key,)
    if not fields:
        return Item(path, None, (), {((), ()): place(())})
    boxes = [(tuple(c.state["offsets"]), tuple(c.state["sizes"])) for c in fields["chunks"]]
    chunks = {box: place(box[0]) for box in boxes if math.prod(box[1])}
    return Item(path, fields["properties"].state[0], tuple(fields["size"]), chunks)
