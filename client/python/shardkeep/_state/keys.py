"""What a dotted key says by itself."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardkeep._errors import InvalidArgumentError

# Lists of the parameters in an optimizer's group. They describe the optimizer as it is built, so a
# load keeps them.
MEMBER_LISTS = ("params", "param_names")


def is_valid_key(key: str) -> bool:
    return bool(key) and (key.isascii() or not any("\ud800" <= c <= "\udfff" for c in key))


def is_member_list(key: str) -> bool:
    """Whether a key lists a group's parameters, on which pipeline stages rightly differ."""
    parts = key.split(".")
    return parts[-3:-2] == ["param_groups"] and parts[-1] in MEMBER_LISTS


class Selection:
    """The keys that a `keys=` argument picks: those that a glob names, and all below them."""

    def __init__(self, globs: str | Iterable[str] | None) -> None:
        self._everything = globs is None
        names: list[Any] = [] if globs is None else [globs]
        if isinstance(globs, Iterable) and not isinstance(globs, str):
            names = list(globs)
        if not all(isinstance(name, str) for name in names):
            raise InvalidArgumentError("keys must be strings")
        self._literals = set(names)  # A key may itself contain a glob's special characters.
        self._patterns = {
            name: re.compile(f"{fnmatch.translate(name)}|{fnmatch.translate(name + '.*')}")
            for name in names
            if set(name) & set("*?[")
        }

    def __contains__(self, key: str) -> bool:
        return self._everything or any(True for _ in self._globs_matching(key))

    def unmatched(self, keys: Iterable[str]) -> list[str]:
        """The globs that pick none of `keys`."""
        if self._everything:
            return []
        return sorted(self._literals - {glob for key in keys for glob in self._globs_matching(key)})

    def _globs_matching(self, key: str) -> Iterator[str]:
        parts = key.split(".")
        yield from self._literals.intersection(".".join(parts[: i + 1]) for i in range(len(parts)))
        yield from (glob for glob, pattern in self._patterns.items() if pattern.match(key))
