"""OmegaConf's configurations. They look like dicts and lists, but reading an item resolves it.

That can fail, or replace `${...}` with what it meant on one day. So each is stored as one value.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

_FLAGS = ("struct", "readonly")


def is_config(node: object) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(node, omegaconf.Container)


def describe(config: Any) -> tuple[str, object] | None:
    """A tag and the plain data to store under it, or None if this is not a configuration."""
    if not is_config(config):
        return None
    flags = {name: True for name in _FLAGS if config._get_flag(name)}
    return "omegaconf", [_unresolved(config), flags]


def from_description(content: list[Any]) -> Any:
    """Where OmegaConf is not installed, plain dicts and lists."""
    items, flags = content
    if not importlib.util.find_spec("omegaconf"):
        return items
    known = {name: True for name in _FLAGS if name in flags}
    return importlib.import_module("omegaconf").OmegaConf.create(items, flags=known or None)


def refill(old: Any, new: Any, keep_others: bool) -> list[str] | None:
    """Puts what was loaded in the caller's own configuration, or returns None if they are unlike.

    With `keep_others` it keeps the fields that were not saved, and returns their dotted names.
    """
    if not is_config(old):
        return None
    items = _unresolved(new) if is_config(new) else new
    if type(items) is not type(_unresolved(old)):
        return None
    kept = list(_add_defaults(items, _unresolved(old))) if keep_others else []
    with sys.modules["omegaconf"].flag_override(old, list(_FLAGS), False):
        if type(items) is list:
            del old[:]
            old.extend(items)
        else:
            for name in _unresolved(old).keys() - items.keys():
                del old[name]
            for name, item in items.items():
                old[name] = item
    return kept


def _add_defaults(items: Any, defaults: Any) -> Iterator[str]:
    if type(items) is dict and type(defaults) is dict:
        for name, default in defaults.items():
            if name in items:
                yield from (f"{name}.{rest}" for rest in _add_defaults(items[name], default))
            else:
                items[name] = default
                yield str(name)


def _unresolved(config: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
