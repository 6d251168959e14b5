"""What a dotted key says by itself."""

from collections.abc import Iterable
from typing import Any

from shardkeep._core import KeyFilter
from shardkeep._errors import InvalidArgumentError

# Lists of the parameters in an optimizer's group. They describe the optimizer as it is built, so a
# load keeps them.
MEMBER_LISTS = ("params", "param_names")


def is_valid_key(key: str) -> bool:
    return bool(key) and (key.isascii() or not any("\ud800" <= c <= "\udfff" for c in key))


def as_utf8(text: str) -> str:
    """`text` with its lone surrogates spelt out, as they are in a stored key."""
    return text.encode(errors="backslashreplace").decode()


def is_member_list(key: str) -> bool:
    """Whether a key lists a group's parameters, on which pipeline stages rightly differ."""
    parts = key.split(".")
    return parts[-3:-2] == ["param_groups"] and parts[-1] in MEMBER_LISTS


class Selection:
    """The keys that a `keys=` argument picks: those that a glob names, and all below them."""

    def __init__(self, globs: str | Iterable[str] | None) -> None:
        names: list[Any] = [] if globs is None else [globs]
        if isinstance(globs, Iterable) and not isinstance(globs, str):
            names = list(globs)
        if not all(isinstance(name, str) for name in names):
            raise InvalidArgumentError("keys must be strings")
        self.is_everything = globs is None
        self._is_empty = not names
        self._filter = KeyFilter(list(map(as_utf8, names)))

    def __contains__(self, key: str) -> bool:
        return self.is_everything or (not self._is_empty and self._filter.picks(as_utf8(key)))

    def unmatched(self, keys: Iterable[str]) -> list[str]:
        """The globs that pick none of `keys`."""
        return [] if self._is_empty else self._filter.unmatched(list(map(as_utf8, keys)))
