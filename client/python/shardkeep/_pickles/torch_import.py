"""Imports `torch.save` files: one, or those of a `pytorch_model.bin` index."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError, UnsafeValueError, first_few
from shardkeep._pickles.archive_reader import Archive, MappedFile, load
from shardkeep._pickles.files import FileRange, reading
from shardkeep._pickles.source import Source
from shardkeep._state.flatten import flatten, is_container, is_mapping, is_stateful
from shardkeep._state.keys import is_valid_key
from shardkeep._state.metadata import with_metadata_as_item

_KEPT_CLASSES = (dict, OrderedDict, Counter, list, tuple)


def describe(source: Source) -> None:
    state: Any = OrderedDict()
    state._metadata = {}
    file_of: dict[Any, Path] = {}
    mapped_files: list[MappedFile] = []
    for path in source.model.weight_files:
        with reading(path):
            loaded = as_mapping(_load(_core.InputFile(path), source, mapped_files), source)
        for key in loaded:
            if file_of.setdefault(key, path) != path:
                raise InvalidArgumentError(
                    f"{path}: duplicate key {key!r}: it is also in {file_of[key].name!r}"
                )
        state.update(loaded)
        if isinstance(loaded, OrderedDict) and isinstance(vars(loaded).get("_metadata"), dict):
            state._metadata.update(vars(loaded)["_metadata"])
    named = {
        key: path for key, path in file_of.items() if isinstance(key, str) and is_valid_key(key)
    }
    source.notes += source.model.check_index(named)
    add_state(source, state, mapped_files)


def add_state(source: Source, state: Mapping[Any, Any], mapped_files: list[MappedFile]) -> None:
    """Describes an unpickled state, whose tensors may lie in `mapped_files`."""
    lost_classes: set[str] = set()

    def expand(node: Any) -> Any:
        if type(node) not in _KEPT_CLASSES and (is_mapping(node) or is_container(node)):
            lost_classes.add(type(node).__name__)
        return with_metadata_as_item(node)

    try:
        source.outgoing.add_leaves(flatten(expand(state), expand=expand, reserved=source.reserved))
    except InvalidArgumentError as error:
        error.args = (f"{source.model.path}: {error}",)
        raise
    if lost_classes:
        classes = first_few(sorted(lost_classes))
        source.notes.append(f"containers of these classes became plain ones: {classes}")
    for mapped in mapped_files:
        _core.unmap(source.outgoing.state, mapped.file, mapped.address)


def as_mapping(loaded: Any, source: Source) -> Mapping[Any, Any]:
    kind = type(loaded).__name__
    if is_stateful(loaded):
        source.notes.append(f"the file holds a whole {kind}; imported its state_dict()")
        loaded = loaded.state_dict()
    if is_mapping(loaded):
        return loaded
    source.notes.append(f"the file holds a {kind} and not a dict; it is under the key 'data'")
    return {"data": loaded}


def _load(file: _core.InputFile, source: Source, mapped_files: list[MappedFile]) -> Any:
    archive = Archive(FileRange(file, 0, file.size)) if file.read(0, 2) == b"PK" else None
    if archive:
        archive.check(source.on_checked)
    with file.path.open("rb") as stream:
        if not archive or not archive.is_mappable():
            source.notes.append(f"{file.path.name!r} is old or repacked, so it was read whole")
            return load(file.path, stream, allow_pickle=source.allow_pickle)
    mapped_files.append(MappedFile(file))
    try:
        return archive.unpickle(mapped_files[-1])
    except UnsafeValueError:
        if not source.allow_pickle:
            raise
    mapped_files.pop()
    # Arbitrary code may change the tensors as it loads them, so the file no longer speaks for them.
    return load(file.path, file.path, allow_pickle=True, mapped=True)
