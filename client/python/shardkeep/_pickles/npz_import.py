"""Imports what `numpy.savez` and `numpy.savez_compressed` write: a zip archive of .npy files."""

import functools
import math
import sys
import threading
import zipfile
from typing import IO, Any

import numpy as np

from shardkeep import _core
from shardkeep._numpy.memory import Array, at_address, dtype_number, region_of
from shardkeep._pickles.files import FileRange, data_of, reading, unsafe
from shardkeep._pickles.source import Source
from shardkeep._state.flatten import flatten

_CHECK_BYTES = 1 << 20


def describe(source: Source) -> None:
    (path,) = source.model.weight_files
    with reading(path):
        archive = _Archive(source, _core.InputFile(path))
    for key, nesting, member in flatten(archive.members):
        with reading(f"{path}: {key!r}"):
            archive.add(key, nesting, member)


class _Archive:
    def __init__(self, source: Source, file: _core.InputFile) -> None:
        self._source = source
        self._whole = FileRange(file, 0, file.size)
        self._zip = zipfile.ZipFile(self._whole)
        # As `numpy.load` has it, the last member of a name wins.
        self.members = {it.filename.removesuffix(".npy"): it for it in self._zip.infolist()}
        # The client's streams work through neighbouring pieces, which may be in two arrays.
        self._inflated = functools.lru_cache(maxsize=2)(self._read)
        self._inflating = threading.Lock()

    def add(self, key: str, nesting: bytes, member: zipfile.ZipInfo) -> None:
        outgoing = self._source.outgoing
        if not member.filename.endswith(".npy"):
            return outgoing.add_leaf(key, nesting, self._zip.read(member))
        with self._zip.open(member) as stream:
            shape, is_fortran, dtype = _read_header(stream, self._source.allow_pickle)
            header_bytes = stream.tell()
            while stream.read(_CHECK_BYTES):  # Reaching the end checks the CRC.
                self._source.on_checked(_CHECK_BYTES * member.compress_size // member.file_size)
        if dtype is not None and dtype.hasobject and not self._source.allow_pickle:
            raise unsafe(self._whole.file.path, f"{key!r} is an array of objects")
        number = None if dtype is None else dtype_number(dtype)
        if not number or not math.prod(shape):
            return outgoing.add_leaf(key, nesting, self._read(member))
        if member.file_size - header_bytes < math.prod(shape) * dtype.itemsize:
            raise ValueError(f"truncated: it is too short for {dtype} {list(shape)}")

        state, origin = outgoing.state, [0] * len(shape)
        state.add_tensor(key, nesting, number, shape, False)
        state.mark_numpy(True)
        if member.compress_type == zipfile.ZIP_STORED:
            data = data_of(self._whole, member)
            strides = [math.prod(shape[:dim]) for dim in range(len(shape))] if is_fortran else []
            _core.add_file_shard(
                state, origin, shape, data.file, data.start + header_bytes, strides
            )
        else:
            state.add_fetched_shard(origin, shape, functools.partial(self._fetch, member))

    def _read(self, member: zipfile.ZipInfo) -> Array:
        with self._zip.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=self._source.allow_pickle)

    def _fetch(
        self, member: zipfile.ZipInfo, offsets: list[int], sizes: list[int], address: int
    ) -> None:
        with self._inflating, reading(f"{self._whole.file.path}: {member.filename!r}"):
            array = self._inflated(member)
        at_address(address, sizes, array.dtype)[...] = region_of(array, offsets, sizes)


def _read_header(stream: IO[bytes], is_trusted: bool) -> tuple[tuple[int, ...], bool, Any]:
    """Later versions are only for records whose fields have names outside Latin-1: no tensors."""
    version = np.lib.format.read_magic(stream)
    # As in `numpy.load`, a trusted file's header may be of any length.
    options = {"max_header_size": sys.maxsize} if is_trusted else {}
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(stream, **options)
    if version == (2, 0):
        return np.lib.format.read_array_header_2_0(stream, **options)
    return (), False, None
