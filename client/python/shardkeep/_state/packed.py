"""Tensors that are stored as several entries: PyTorch's subclasses, such as quantized weights.

The entries lie in a dict at the tensor's key. One, named `MARKER`, is a value with the tensor's
apparent dtype and shape. `_torch.subclasses` knows what the others are.
"""

from collections.abc import Callable, Sequence
from typing import Any

from shardkeep import _core
from shardkeep._core import StoredEntry
from shardkeep._errors import DataLossError

MARKER = "__tensor_subclass__"

# Gives whole entries at once, as new tensors and decoded values.
Read = Callable[[list[StoredEntry]], list[Any]]

# What the marker's nesting has after the name of its tensor.
_MARKER_NESTING = b',"dict","%b"]' % MARKER.encode()


class Packed(StoredEntry):
    """Stands in a listing for all the entries of one tensor.

    Attributes:
        parts: The entries, by the rest of their keys.
    """

    def __init__(self, marker: StoredEntry, described: Any, read: Read) -> None:
        key = marker.key.removesuffix(f".{MARKER}")
        nesting = marker.nesting.removesuffix(_MARKER_NESTING) + b"]"
        try:
            dtype, shape = _core.dtype_number(described["dtype"]), described["shape"]
            super().__init__(marker, key, nesting, dtype, shape)
        except (KeyError, TypeError, ValueError) as error:
            raise DataLossError(f"cannot decode {marker.key!r}: {error}", keys=[key]) from error
        self.parts: dict[str, StoredEntry] = {}
        self.read = read

    def is_tensor_of(self, dtype: int, shape: Sequence[int], /) -> bool:
        return False  # It never goes as it is into a plain tensor.


def gather(entries: list[StoredEntry], read: Read) -> list[StoredEntry]:
    """The entries, with a `Packed` in place of the parts of each such tensor."""
    markers = [e for e in entries if e.nesting.endswith(_MARKER_NESTING) and not e.per_rank]
    by_nesting = {
        marker.nesting.rpartition(b',"')[0]: Packed(marker, described, read)
        for marker, described in zip(markers, read(markers), strict=True)
    }
    gathered: list[StoredEntry] = []
    for entry in entries:
        packed = by_nesting.get(entry.nesting.rpartition(b',"')[0])
        if packed is None:
            gathered.append(entry)
            continue
        if not packed.parts:
            gathered.append(packed)
        packed.parts[entry.key.removeprefix(f"{packed.key}.")] = entry
    return gathered
