"""Tells an export which entries make up the files of a model folder.

Left to itself, an `hf` export would put every tensor in the model's files, the optimizer's too.
So a save carries the record that an import makes of a folder: see client/formats/original.h.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

import torch

_RECORD, _REST = ".shardkeep-import/original.json", ".shardkeep-import/rest"

SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class ExportRecord:
    """Each entry of the checkpoint must be under the prefix of exactly one of its files."""

    def __init__(self) -> None:
        self._models: list[dict[str, Any]] = []
        self._rest = b""

    def add_safetensors(self, prefix: str, path: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """A file of the entries `prefix + key`. A sharded tensor is whole in it."""
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        stretches: list[Any] = []
        end = 0
        # Widest elements first, so that every tensor is aligned for readers that map the file.
        for key, tensor in sorted(tensors.items(), key=lambda it: -it[1].dtype.itemsize):
            shape = list(tensor.shape)
            start, end = end, end + tensor.numel() * tensor.dtype.itemsize
            dtype = SAFETENSORS_DTYPES[tensor.dtype]
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            if end > start:
                stretches.append([0, prefix + key, [0] * len(shape), shape])
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._add(prefix, path, struct.pack("<Q", len(text)) + text, stretches)

    def leave_out(self, prefix: str, path: str, note: str) -> None:
        """Has a note written in place of the entries under `prefix`."""
        self._add(prefix, path, note.encode(), [])

    def files(self) -> dict[str, bytes]:
        record = {"version": 1, "models": self._models, "empty_folders": [], "executables": []}
        return {_RECORD: json.dumps(record).encode(), _REST: self._rest}

    def _add(self, prefix: str, path: str, start: bytes, stretches: list[Any]) -> None:
        folder, slash, name = path.rpartition("/")
        file = {"name": name, "stretches": [[len(start)], *stretches]}
        self._models.append(
            {
                "packing": "safetensors",
                "subfolder": folder + slash,
                "prefix": prefix,
                "files": [file],
            }
        )
        self._rest += start
