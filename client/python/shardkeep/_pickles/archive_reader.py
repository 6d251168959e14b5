"""Opens what `torch.save` wrote without reading its tensors into memory.

The file is a zip archive: a pickle, and one uncompressed record for each storage. PyTorch's
restricted unpickler rebuilds the tensors over a read-only mapping of the file. Nothing touches
those pages: a tensor's address only says where in the file the C++ client will find it.
"""

import contextlib
import io
import mmap
import pickle
import pickletools
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._weights_only_unpickler import Unpickler

from shardkeep import _core
from shardkeep._errors import Error, InvalidArgumentError
from shardkeep._pickles.files import FileRange, data_of, unsafe
from shardkeep._pickles.libraries import import_for_pickle
from shardkeep._pickles.opcodes import Rename, in_protocol_2

_CHECK_BYTES = 1 << 20


def load(where: object, source: Any, *, allow_pickle: bool, mapped: bool = False) -> Any:
    """`torch.load`, with Shardkeep's errors."""
    try:
        with contextlib.nullcontext() if allow_pickle else _checking_sparse_indices():
            return torch.load(source, "cpu", weights_only=not allow_pickle, mmap=mapped)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        raise _refusal(where, error.__context__ or error) from error


def missing_from_torch(where: object, name: str) -> Error:
    return InvalidArgumentError(
        f"{where}: names torch.{name}, which PyTorch {torch.__version__} does not have; "
        "a newer release wrote it"
    )


def _refusal(where: object, error: BaseException) -> Error:
    """Why the restricted unpickler stopped. It is not always for what the file holds."""
    why = str(error).partition(". ")[0].partition("\n")[0]
    if (found := re.search(r"GLOBAL torch\.(\w+) ", why)) and found[1] not in vars(torch):
        return missing_from_torch(where, found[1])
    found = re.search(r"Unsupported operand (\d+)", why)
    opcode = next(
        (it for it in pickletools.opcodes if found and ord(it.code) == int(found[1])), None
    )
    if opcode and opcode.proto > 2:
        problem = f"needs a part of pickle protocol {opcode.proto} that the safe reader lacks"
        return unsafe(where, opcode.name, problem)
    return unsafe(where, why)


@contextlib.contextmanager
def _checking_sparse_indices() -> Iterator[None]:
    """A bad index makes PyTorch read out of bounds. Before 2.14, it checks only if asked to."""
    try:
        with torch.sparse.check_sparse_tensor_invariants():
            yield
    finally:  # Those of a failed load lie in its file, and must not be held against the next.
        torch._utils._sparse_tensors_to_validate.clear()


class MappedFile:
    """A file that is being imported, and the address at which it is mapped.

    Writes to a `writable` mapping stay in this process.
    """

    def __init__(self, file: _core.InputFile, writable: bool = False) -> None:
        self.file = file
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        with file.path.open("rb") as stream:
            self._mapping = mmap.mmap(stream.fileno(), file.size, access=access)
        self.address = self.storage(0, 1).data_ptr()

    def storage(self, offset: int, length: int) -> torch.UntypedStorage:
        if length == 0:
            return torch.UntypedStorage()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            view = torch.frombuffer(self._mapping, dtype=torch.uint8, offset=offset, count=length)
        return view.untyped_storage()

    def release(self) -> None:
        """Gives back the pages that have been read. Not for a `writable` mapping."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


class _AnyUnpickler(pickle.Unpickler):
    """Before Python 3.13, only a subclass can be given a `persistent_load` of its own."""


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

    def unpickle(self, mapped: MappedFile, rename: Rename | None = None) -> Any:
        """Goes as far as `torch.load(weights_only=True)`, then raises UnsafeValueError."""
        pickled = in_protocol_2(self._read("data.pkl"), rename)
        import_for_pickle(pickled)
        try:
            with _checking_sparse_indices():
                return self._run(Unpickler(io.BytesIO(pickled), encoding="utf-8"), mapped)
        except pickle.UnpicklingError as error:
            raise _refusal(self._source.file.path, error) from error

    def unpickle_anything(self, mapped: MappedFile, rename: Rename | None = None) -> Any:
        """Runs any code in the pickle. That may change the tensors, so `mapped` is writable."""
        pickled = in_protocol_2(self._read("data.pkl"), rename)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            return self._run(_AnyUnpickler(io.BytesIO(pickled), encoding="utf-8"), mapped)

    def _run(self, unpickler: Any, mapped: MappedFile) -> Any:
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

        unpickler.persistent_load = persistent_load
        # As torch.load does, for a tensor that names its device itself, such as a TPU's.
        options = torch.serialization._serialization_tls
        options.map_location = "cpu"
        try:
            loaded = unpickler.load()
        finally:
            options.map_location = None
        torch._utils._validate_loaded_sparse_tensors()
        return loaded

    def _read(self, name: str) -> bytes:
        return data_of(self._source, self._records[name]).readall()
