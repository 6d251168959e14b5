"""Stores what a tensor subclass says of itself as plain data, and so without a pickle.

That *context* is mostly numbers and dtypes, with some enums and small records. A class is stored by
name. It is looked up only among the modules that the program has imported, and none of its code is
run to make an instance.
"""

import dataclasses
import enum
import sys
from typing import Any

import torch

from shardkeep._state.values import NotPlainError, to_json


class UnknownClassError(LookupError):
    """A stored class is not among those that the program has imported."""


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def class_named(name: str) -> type:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if not isinstance(found, type):
        raise UnknownClassError(f"needs the class {path}; import {module} before loading it")
    return found


def encode(node: Any) -> Any:
    """Plain data, in which every tuple has a tag. Raises NotPlainError if there is no such form."""
    kind = type(node)
    if kind is list:
        return [encode(item) for item in node]
    if kind is dict:
        return {name: encode(item) for name, item in node.items()}
    if kind is tuple:
        return "tuple", [encode(item) for item in node]
    if kind is torch.device:  # Ranks differ on it, and a load may be on another.
        return ("device",)
    if isinstance(node, enum.Enum):
        return "enum", name_of(kind), node.name
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return "named_tuple", name_of(kind), [encode(item) for item in node]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {it.name: encode(getattr(node, it.name)) for it in dataclasses.fields(node)}
        return "dataclass", name_of(kind), fields
    to_json(node)
    return node


def decode(node: Any, device: torch.device) -> Any:
    kind = type(node)
    if kind is list:
        return [decode(item, device) for item in node]
    if kind is dict:
        return {name: decode(item, device) for name, item in node.items()}
    if kind is not tuple:
        return node
    tag, *content = node
    if tag == "device":
        return device
    if tag == "tuple":
        return tuple(decode(content[0], device))
    cls, fields = class_named(content[0]), decode(content[1], device)
    if tag == "enum" and issubclass(cls, enum.Enum):
        return cls[fields]
    if tag == "named_tuple" and issubclass(cls, tuple):
        return tuple.__new__(cls, fields)
    if tag == "dataclass" and dataclasses.is_dataclass(cls):
        record: Any = object.__new__(cls)
        for it in dataclasses.fields(cls):
            if it.name in fields:
                object.__setattr__(record, it.name, fields[it.name])
        return record
    raise NotPlainError(f"{content[0]} is not a {tag}")
