"""Opens what `torch.save` wrote without reading its tensors into memory.

The file is a zip archive: a pickle, and one uncompressed record for each storage. PyTorch's
restricted unpickler rebuilds the tensors over a read-only mapping of the file. Nothing touches
those pages: a tensor's address only says where in the file the C++ client will find it.
"""

import io
import mmap
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch._weights_only_unpickler import Unpickler

from shardkeep import _core
from shardkeep._pickles.files import FileRange, data_of, unsafe

_CHECK_BYTES = 1 << 20


def load(where: object, source: Any, *, allow_pickle: bool, mapped: bool = False) -> Any:
    """`torch.load`, with Shardkeep's errors."""
    try:
        return torch.load(source, map_location="cpu", weights_only=not allow_pickle, mmap=mapped)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        raise unsafe(where, _first_sentence(error.__context__ or error)) from error


def _first_sentence(error: BaseException) -> str:
    return str(error).partition(". ")[0].partition("\n")[0]


class MappedFile:
    """A file that is being imported, and the address at which it is mapped."""

    def __init__(self, file: _core.InputFile) -> None:
        self.file = file
        with file.path.open("rb") as stream:
            self._mapping = mmap.mmap(stream.fileno(), file.size, access=mmap.ACCESS_READ)
        self.address = self.storage(0, 1).data_ptr()

    def storage(self, offset: int, length: int) -> torch.UntypedStorage:
        if length == 0:
            return torch.UntypedStorage()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            view = torch.frombuffer(self._mapping, dtype=torch.uint8, offset=offset, count=length)
        return view.untyped_storage()


class Archive:
    """One archive, which in a DCP file is followed by others."""

    def __init__(self, source: FileRange) -> None:
        self._source = source
        try:
            self._zip = zipfile.ZipFile(source)
        except zipfile.BadZipFile as error:
            raise ValueError(f"truncated, or not written by torch.save ({error})") from error
        # All names start with one folder.
        self._records = {item.filename.partition("/")[2]: item for item in self._zip.infolist()}
        if "constants.pkl" in self._records:
            raise ValueError("it is a TorchScript program; save its state_dict() instead")
        if "data.pkl" not in self._records:
            raise ValueError("a zip archive, but not one written by torch.save")

    def check(self, on_bytes: Callable[[int], None]) -> None:
        """Verifies every record's CRC-32, which `torch.load` never does."""
        for name, record in self._records.items():
            if record.CRC == 0 or record.compress_type != zipfile.ZIP_STORED:
                continue  # Saved with checksums turned off, or repacked.
            data, crc = data_of(self._source, record), 0
            for offset in range(0, data.length, _CHECK_BYTES):
                part = data.file.read(data.start + offset, min(_CHECK_BYTES, data.length - offset))
                crc = zlib.crc32(part, crc)
                on_bytes(len(part))
            if crc != record.CRC:
                raise ValueError(f"damaged: record {name!r} fails its checksum")

    def is_mappable(self) -> bool:
        """Whether the storages lie in the file just as they would in memory."""
        return all(
            item.compress_type == zipfile.ZIP_STORED for item in self._records.values()
        ) and ("byteorder" not in self._records or self._read("byteorder") == b"little")

    def unpickle(self, mapped: MappedFile) -> Any:
        """Goes as far as `torch.load(weights_only=True)`, then raises UnsafeValueError."""

        def persistent_load(saved: tuple[Any, ...]) -> torch.TypedStorage:
            _, kind, key, _device, count = saved
            dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
            data = data_of(self._source, self._records[f"data/{key}"])
            if count * dtype.itemsize != data.length:
                raise ValueError(
                    f"storage {key} needs {count * dtype.itemsize} bytes, has {data.length}"
                )
            storage = mapped.storage(data.start, data.length)
            return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)

        unpickler = Unpickler(io.BytesIO(self._read("data.pkl")), encoding="utf-8")
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
        # As torch.load does, for a tensor that names its device itself, such as a TPU's.
        options = torch.serialization._serialization_tls
        options.map_location = "cpu"
        try:
            return unpickler.load()
        except pickle.UnpicklingError as error:
            raise unsafe(self._source.file.path, _first_sentence(error)) from error
        finally:
            options.map_location = None
            torch._utils._validate_loaded_sparse_tensors()

    def _read(self, name: str) -> bytes:
        return data_of(self._source, self._records[name]).readall()
