"""Writes a file that `torch.load` opens, without holding whole tensors.

`torch.save` needs every tensor in memory, so this writes its layout directly: a zip archive of
uncompressed, aligned records, one for the pickle and one for each storage that it names. Only a
tensor subclass is held whole, one at a time, because its class has to say how it is pickled.
"""

import codecs
import ctypes
import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

from shardkeep._pickles.outline import Outline
from shardkeep._pickles.source import Progress
from shardkeep._state import values
from shardkeep._state.packed import Packed
from shardkeep._torch.subclass_loads import read_box, whole_box
from shardkeep._torch.subclasses import plain_parts

_ALIGNMENT = 64
# A local header, the zip64 field, and the start of the field that pads.
_HEADER_BYTES = 30 + 20 + 4

# The dtypes that have a storage class. PyTorch pickles the newer ones over an untyped storage.
_STORAGE_CLASSES = {
    torch.bool: torch.BoolStorage,
    torch.uint8: torch.ByteStorage,
    torch.int8: torch.CharStorage,
    torch.int16: torch.ShortStorage,
    torch.int32: torch.IntStorage,
    torch.int64: torch.LongStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.float32: torch.FloatStorage,
    torch.float64: torch.DoubleStorage,
    torch.complex64: torch.ComplexFloatStorage,
    torch.complex128: torch.ComplexDoubleStorage,
}


def file_names(_outline: Outline, path: Path) -> list[str]:
    return [path.name]


def write(outline: Outline, paths: dict[str, Path], progress: Progress | None) -> None:
    (path,) = paths.values()
    outline.left_out.update({entry.key: "an attached file" for entry in outline.files})
    with path.open("xb") as file, _ArchiveWriter(file) as archive:
        pickled = io.BytesIO()
        pickler = _Pickler(pickled, outline, archive)
        pickler.dump(outline.state)
        archive.add("data.pkl", pickled.getvalue())
        archive.add("byteorder", b"little")
        for index, placeholder in enumerate(pickler.placeholders):
            if placeholder.numel() == 0:
                archive.add(f"data/{index}", b"")
        outline.stream(
            pickler.placeholders,
            lambda index, _offsets, _sizes, data: archive.add(f"data/{index}", data),
            progress,
        )
        archive.add("version", b"3\n")


class _Reference:
    """Stands in the pickle for the storage of a placeholder."""

    def __init__(self, kind: type, key: str, count: int) -> None:
        self.persistent_id = ("storage", kind, key, "cpu", count)


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], outline: Outline, archive: "_ArchiveWriter") -> None:
        super().__init__(file, protocol=2)
        self._outline = outline
        self._archive = archive
        self.placeholders: list[torch.Tensor] = []
        # Those of real tensors, such as sparse ones, with the keys of the records that hold them.
        self._storages: dict[int, tuple[str, torch.UntypedStorage]] = {}
        self._last_subclass: torch.Tensor | None = None

    def reducer_override(self, node: Any) -> Any:
        if isinstance(node, values.PlannerBytes):
            return codecs.encode, (node.decode("latin1"), "latin1")  # As plain bytes are pickled.
        if not self._outline.is_placeholder(node):
            return NotImplemented
        if entry := self._outline.subclass_of(node):
            return self._reduce_subclass(entry)
        key = str(len(self.placeholders))
        self.placeholders.append(node)
        view: tuple[Any, ...] = (0, tuple(node.shape), node.stride(), False, OrderedDict())
        if kind := _STORAGE_CLASSES.get(node.dtype):
            return torch._utils._rebuild_tensor_v2, (_Reference(kind, key, node.numel()), *view)
        untyped = _Reference(torch.UntypedStorage, key, node.nbytes)
        return torch._utils._rebuild_tensor_v3, (untyped, *view, node.dtype)

    def _reduce_subclass(self, entry: Packed) -> Any:
        # The last one has been written by now, but the pickler's memo will not let go of its parts.
        if self._last_subclass is not None:
            for _, part in plain_parts(self._last_subclass):
                part.untyped_storage().resize_(0)
        self._last_subclass = tensor = read_box(entry, whole_box(entry))
        return tensor.__reduce_ex__(2)

    def persistent_id(self, node: Any) -> Any:
        if isinstance(node, _Reference):
            return node.persistent_id
        if isinstance(node, torch.TypedStorage):
            kind, storage = getattr(torch, node._pickle_storage_type()), node._untyped_storage
            count = node._size()
        elif isinstance(node, torch.UntypedStorage):
            kind, storage, count = torch.UntypedStorage, node, node.nbytes()
        else:
            return None
        if storage._cdata not in self._storages:
            key = f"value{len(self._storages)}"
            self._storages[storage._cdata] = key, storage
            contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr() or 1)
            self._archive.add(f"data/{key}", memoryview(contents).cast("B") if contents else b"")
        return ("storage", kind, self._storages[storage._cdata][0], "cpu", count)


class _ArchiveWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._zip = zipfile.ZipFile(file, "w")
        self._name = ""
        self._record: IO[bytes] = io.BytesIO()

    def __enter__(self) -> "_ArchiveWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with self._zip:
            self._record.close()

    def add(self, name: str, data: bytes | bytearray | memoryview) -> None:
        """Extends the last record if it has this name, and otherwise starts one."""
        if name != self._name:
            self._record.close()
            info = zipfile.ZipInfo(f"archive/{name}")
            padding = -(self._file.tell() + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            self._name, self._record = name, self._zip.open(info, "w", force_zip64=True)
        self._record.write(data)
