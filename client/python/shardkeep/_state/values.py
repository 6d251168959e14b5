"""Turns the values of a state, meaning all that is not a dense tensor, into bytes and back.

The first byte names the format; docs/values.md specifies each. Plain data gives the same bytes in
every process, because the server compares the ranks' copies by digest.
"""

import base64
import json
import math
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from shardkeep._errors import DataLossError, UnsafeValueError, warn
from shardkeep._state import configs, numpy_values, pickled_values, torch_values
from shardkeep._state.frameworks import import_torch

JSON = b"J"
BYTES = b"B"
TORCH_SAVE = b"T"
PICKLE = b"K"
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
        if sys.modules.get("torch"):
            return encode_saved(key, torch_values.torch_save(key, value))
    pickled = pickled_values.dumps(key, value)
    _warn_of_pickle(key)
    return PICKLE + pickled


def _warn_of_pickle(key: str) -> None:
    warn(f"{key!r} is not plain data, so it is pickled; loading it needs allow_pickle=True")


def is_empty_dict(data: bytes) -> bool:
    return any(data == encode("", kind()) for kind in _MAPPING_TAGS)


def encode_saved(key: str, saved: bytes) -> bytes:
    """Encodes what `torch.save` wrote. Warns if the result will need `allow_pickle`."""
    try:
        torch_values.unpickle(key, saved, allow_pickle=False)
    except UnsafeValueError:
        _warn_of_pickle(key)
    return TORCH_SAVE + saved


def decode(key: str, data: bytes, *, allow_pickle: bool = False) -> Any:
    """The inverse of `encode`. Runs no code from `data` unless `allow_pickle` is set."""
    tag, payload = data[:1], data[1:]
    if tag == BYTES:
        return payload
    if tag == PLANNER_BYTES:
        return PlannerBytes(payload)
    if tag == TORCH_SAVE:
        return torch_values.unpickle(key, payload, allow_pickle)
    if tag == PICKLE:
        return pickled_values.loads(key, payload, allow_pickle)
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
        if data[:1] == PICKLE:
            return pickled_values.StillPickled(pickle.loads, data[1:])
        torch = import_torch("a pickled value")
        return pickled_values.StillPickled(torch.storage._load_from_bytes, data[1:])


def to_json(value: Any, as_name: bool = False) -> Any:
    """Rewrites plain data in JSON's types. What JSON lacks becomes `{tag: content}`.

    A name in a nesting is limited to the types that every release can read.
    """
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
        return {"tuple": [to_json(item, as_name) for item in value]}
    if kind in _MAPPING_TAGS:
        return {_MAPPING_TAGS[kind]: [[to_json(k), to_json(v)] for k, v in value.items()]}
    if kind is set:  # Iteration order differs between processes.
        return {"set": sorted((to_json(item) for item in value), key=dump_json)}
    if kind is bytes or kind is bytearray:
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": [to_json(value.real), to_json(value.imag)]}
    if tagged := torch_values.to_json(value):
        return tagged
    if not as_name and (described := numpy_values.describe(value) or configs.describe(value)):
        return {described[0]: to_json(described[1])}
    raise NotPlainError(kind.__qualname__)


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
    "size": torch_values.size_of,
    "dtype": torch_values.dtype_named,
    "device": torch_values.device_named,
    "omegaconf": configs.from_description,
    **numpy_values.FROM_TAG,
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
