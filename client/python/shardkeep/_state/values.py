"""Turns the values of a state, meaning all that is not a dense tensor, into bytes and back.

The first byte names the format; docs/values.md specifies each. Plain data gives the same bytes in
every process, because the server compares the ranks' copies by digest.
"""

import base64
import io
import json
import math
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from shardkeep._errors import DataLossError, UnsafeValueError, invalid, warn

JSON = b"J"
BYTES = b"B"
TORCH_SAVE = b"T"
PLANNER_BYTES = b"P"

_MAPPING_TAGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}


class PlannerBytes(bytes):
    """Whatever a custom DCP planner made of a value. Only its counterpart can interpret it."""


class NotPlainError(TypeError):
    """The JSON format has no form for a value."""


def encode(key: str, value: object) -> bytes:
    """Encodes plain data without pickle. Warns if the result will need `allow_pickle`."""
    if type(value) is bytes:
        return BYTES + value
    try:
        return JSON + dump_json(to_json(value))
    except (NotPlainError, RecursionError):  # Only pickle can express a cycle.
        return encode_saved(key, torch_save(key, value))


def is_empty_dict(data: bytes) -> bool:
    return any(data == encode("", kind()) for kind in _MAPPING_TAGS)


def encode_saved(key: str, saved: bytes) -> bytes:
    """Encodes what `torch.save` wrote. Warns if the result will need `allow_pickle`."""
    try:
        _unpickle(key, saved, allow_pickle=False)
    except UnsafeValueError:
        warn(f"{key!r} is not plain data, so it is pickled; loading it needs allow_pickle=True")
    return TORCH_SAVE + saved


def decode(key: str, data: bytes, *, allow_pickle: bool = False) -> Any:
    """The inverse of `encode`. Runs no code from `data` unless `allow_pickle` is set."""
    tag, payload = data[:1], data[1:]
    if tag == BYTES:
        return payload
    if tag == PLANNER_BYTES:
        return PlannerBytes(payload)
    if tag == TORCH_SAVE:
        return _unpickle(key, payload, allow_pickle)
    try:
        if tag != JSON:
            raise ValueError(f"unknown format {tag!r}")
        return load_json(payload)
    except ValueError as error:
        raise DataLossError(f"cannot decode the value {key!r}: {error}", keys=[key]) from error


def decode_for_torch_save(key: str, data: bytes) -> Any:
    """Like `decode`, but leaves pickled objects to whoever loads the file that they go in."""
    try:
        return decode(key, data)
    except UnsafeValueError:
        return _StillPickled(data[1:])


class _StillPickled:
    """Unpickles as the value that `torch.save` wrote, and so only with `weights_only=False`."""

    def __init__(self, saved: bytes) -> None:
        self._saved = saved

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.storage._load_from_bytes, (self._saved,)


def torch_save(key: str, value: object) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise invalid(key, f"is neither plain data nor picklable: {error}") from error
    return buffer.getvalue()


def is_torch_save(data: bytes) -> bool:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return False
    return any(name.endswith("/data.pkl") for name in zipfile.ZipFile(io.BytesIO(data)).namelist())


def _unpickle(key: str, saved: bytes, allow_pickle: bool) -> Any:
    try:
        return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=not allow_pickle)
    except (ImportError, AttributeError) as error:
        why = f"cannot be unpickled: {error}; is the module of its class on PYTHONPATH?"
        raise invalid(key, why) from error
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        raise UnsafeValueError(
            f"{key!r} holds pickled objects, and loading those can run any code; "
            "pass allow_pickle=True if you trust whoever saved it",
            keys=[key],
        ) from error


def to_json(value: Any) -> Any:
    """Rewrites plain data in JSON's types. What JSON lacks becomes `{tag: content}`."""
    kind = type(value)  # A subclass would come back as its base, so it is not plain.
    if value is None or kind is str or kind is bool:
        return value
    if kind is int:  # Python refuses to parse very long decimals.
        return value if value.bit_length() <= 64 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return [to_json(item) for item in value]
    if kind is tuple:
        return {"tuple": [to_json(item) for item in value]}
    if kind in _MAPPING_TAGS:
        return {_MAPPING_TAGS[kind]: [[to_json(k), to_json(v)] for k, v in value.items()]}
    if kind is set:  # Iteration order differs between processes.
        return {"set": sorted((to_json(item) for item in value), key=dump_json)}
    if kind is bytes or kind is bytearray:
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": [to_json(value.real), to_json(value.imag)]}
    if kind is torch.Size:
        return {"size": list(value)}
    if kind is torch.dtype or kind is torch.device:
        return {kind.__name__: str(value).removeprefix("torch.")}
    raise NotPlainError(kind.__qualname__)


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


_FROM_TAG: dict[str, Callable[[Any], object]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "set": set,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "complex": lambda parts: complex(*parts),
    "size": torch.Size,
    "dtype": _dtype_named,
    "device": torch.device,
}


def _from_tagged(tagged: dict[str, Any]) -> object:
    ((tag, content),) = tagged.items()
    return _FROM_TAG[tag](content)


_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))
_DECODER = json.JSONDecoder(object_hook=_from_tagged)


def dump_json(tree: object) -> bytes:
    """Serialises the result of `to_json`."""
    return _ENCODER.encode(tree).encode(errors="surrogatepass")


def load_json(data: bytes) -> Any:
    """Undoes both `dump_json` and `to_json`, or raises ValueError."""
    try:
        return _DECODER.decode(data.decode(errors="surrogatepass"))
    except (KeyError, TypeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"malformed content ({error!r})") from error
