"""Reading parts of the files that are being imported, and saying what is wrong with them."""

import contextlib
import io
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

from shardkeep import _core
from shardkeep._errors import Error, InvalidArgumentError, UnsafeValueError

AS_FILES = "to store the folder as it is, pass --format files"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # A signature, and the lengths of the two last fields.


@contextlib.contextmanager
def reading(where: object) -> Iterator[None]:
    """Turns the many ways in which a bad pickle fails into an error that says `where`."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InvalidArgumentError(f"{where}: cannot be read: {error}") from error


def unsafe(
    where: object, why: object, problem: str = "holds more than tensors and plain data"
) -> UnsafeValueError:
    return UnsafeValueError(
        f"{where}: {problem}, and unpickling that can run any code. "
        f"If you trust it, pass --allow-pickle, or allow_pickle=True in Python. ({why})"
    )


class FileRange(io.RawIOBase):
    """A part of a file, as a file of its own."""

    def __init__(self, file: _core.InputFile, start: int, length: int) -> None:
        if not 0 <= start <= start + length <= file.size:
            raise ValueError(f"truncated: it needs {start + length} bytes, but has {file.size}")
        self.file, self.start, self.length = file, start, length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self.length)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), max(0, self.length - self._position))
        data = self.file.read(self.start + self._position, wanted)
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


def data_of(archive: FileRange, record: zipfile.ZipInfo) -> FileRange:
    """Where the bytes of a zip archive's uncompressed record lie."""
    file, header = archive.file, archive.start + record.header_offset
    signature, *lengths = _LOCAL_HEADER.unpack(file.read(header, _LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise ValueError(f"damaged: record {record.filename!r} has no header")
    return FileRange(file, header + _LOCAL_HEADER.size + sum(lengths), record.file_size)
