"""Takes a prefix off the dotted paths of a nested state, and off those in its `_metadata`."""

from collections import OrderedDict
from typing import Any

from shardkeep._errors import InvalidArgumentError
from shardkeep._state.flatten import children, is_container


def strip(node: Any, prefix: str) -> dict[Any, Any]:
    """What is under `prefix` in `node`, lifted out of the containers that it leads through."""
    result: dict[Any, Any] = {}
    for name, child in children(node):
        if not prefix:
            result[name] = child
        elif prefix.startswith(f"{name}.") and is_container(child):
            result = merge(result, strip(child, prefix.removeprefix(f"{name}.")))
        elif str(name).startswith(prefix):
            result = merge(result, {str(name).removeprefix(prefix): child})
    versions = {
        f"{path}.".removeprefix(prefix)[:-1]: version
        for path, version in _metadata_of(node).items()
        if f"{path}.".startswith(prefix)
    }
    return _with_metadata(result, versions)


def merge(into: dict[Any, Any], more: dict[Any, Any]) -> dict[Any, Any]:
    for name, child in more.items():
        if into.setdefault(name, child) is not child:
            raise InvalidArgumentError(f"without the prefix, two things would be named {name!r}")
    return _with_metadata(into, _metadata_of(more))


def _metadata_of(node: Any) -> dict[str, Any]:
    return vars(node).get("_metadata", {}) if isinstance(node, OrderedDict) else {}


def _with_metadata(state: dict[Any, Any], versions: dict[str, Any]) -> dict[Any, Any]:
    if not versions:
        return state
    result = state if isinstance(state, OrderedDict) else OrderedDict(state)
    vars(result)["_metadata"] = OrderedDict({**versions, **_metadata_of(state)})
    return result
