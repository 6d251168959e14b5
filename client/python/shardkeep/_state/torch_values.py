"""The parts of the value formats that are PyTorch's. It is imported when a value needs it."""

import io
import pickle
import sys
import zipfile
from typing import Any

from shardkeep._state.frameworks import import_torch
from shardkeep._state.pickled_values import pickling, refusal, unpickling


def to_json(value: Any) -> dict[str, Any] | None:
    """None unless the value is a size, a dtype or a device."""
    if torch := sys.modules.get("torch"):
        kind = type(value)
        if kind is torch.Size:
            return {"size": list(value)}
        if kind is torch.dtype or kind is torch.device:
            return {kind.__name__: str(value).removeprefix("torch.")}
    return None


def size_of(sizes: list[int]) -> object:
    return import_torch("a stored torch.Size").Size(sizes)


def device_named(name: str) -> object:
    return import_torch("a stored torch.device").device(name)


def dtype_named(name: str) -> object:
    torch = import_torch("a stored torch.dtype")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


def torch_save(key: str, value: object) -> bytes:
    torch, buffer = import_torch(f"{key!r} is not plain data, so saving it"), io.BytesIO()
    with pickling(key):
        torch.save(value, buffer)
    return buffer.getvalue()


def is_torch_save(data: bytes) -> bool:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return False
    return any(name.endswith("/data.pkl") for name in zipfile.ZipFile(io.BytesIO(data)).namelist())


def unpickle(key: str, saved: bytes, allow_pickle: bool) -> Any:
    torch = import_torch(f"{key!r} was written by torch.save, so loading it")
    try:
        with unpickling(key):
            return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        raise refusal(key) from error
