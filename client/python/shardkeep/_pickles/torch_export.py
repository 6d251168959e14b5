"""Writes a file that `torch.load` opens, without ever holding a whole tensor.

`torch.save` needs every tensor in memory, so this writes its layout directly: a zip archive of
uncompressed, aligned records, first the pickle and then one for each storage that it names.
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
    pickled = io.BytesIO()
    pickler = _Pickler(pickled, outline)
    pickler.dump(outline.state)

    with path.open("xb") as file, _ArchiveWriter(file) as archive:
        archive.add("data.pkl", pickled.getvalue())
        archive.add("byteorder", b"little")
        for key, storage in pickler.storages.values():
            contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr() or 1)
            archive.add(f"data/{key}", bytes(contents))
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
    def __init__(self, file: IO[bytes], outline: Outline) -> None:
        super().__init__(file, protocol=2)
        self._outline = outline
        self.placeholders: list[torch.Tensor] = []
        # Those of tensors inside values, such as sparse ones, with their records' keys.
        self.storages: dict[int, tuple[str, torch.UntypedStorage]] = {}

    def reducer_override(self, node: Any) -> Any:
        if isinstance(node, values.PlannerBytes):
            return codecs.encode, (node.decode("latin1"), "latin1")  # As plain bytes are pickled.
        if not self._outline.is_placeholder(node):
            return NotImplemented
        key = str(len(self.placeholders))
        self.placeholders.append(node)
        view: tuple[Any, ...] = (0, tuple(node.shape), node.stride(), False, OrderedDict())
        if kind := _STORAGE_CLASSES.get(node.dtype):
            return torch._utils._rebuild_tensor_v2, (_Reference(kind, key, node.numel()), *view)
        untyped = _Reference(torch.UntypedStorage, key, node.nbytes)
        return torch._utils._rebuild_tensor_v3, (untyped, *view, node.dtype)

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
        key, _ = self.storages.setdefault(storage._cdata, (f"value{len(self.storages)}", storage))
        return ("storage", kind, key, "cpu", count)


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

    def add(self, name: str, data: bytes | bytearray) -> None:
        """Extends the last record if it has this name, and otherwise starts one."""
        if name != self._name:
            self._record.close()
            info = zipfile.ZipInfo(f"archive/{name}")
            padding = -(self._file.tell() + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            self._name, self._record = name, self._zip.open(info, "w", force_zip64=True)
        self._record.write(data)
