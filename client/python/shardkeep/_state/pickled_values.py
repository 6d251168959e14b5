"""Values that only a pickle can hold, and the errors of pickling them in any way."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep._errors import UnsafeValueError, invalid


@contextlib.contextmanager
def pickling(key: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise invalid(key, f"is neither plain data nor picklable: {error}") from error


@contextlib.contextmanager
def unpickling(key: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        why = f"cannot be unpickled: {error}; is the module of its class on PYTHONPATH?"
        raise invalid(key, why) from error


def refusal(key: str) -> UnsafeValueError:
    return UnsafeValueError(
        f"{key!r} holds pickled objects, and loading those can run any code; "
        "pass allow_pickle=True if you trust whoever saved it",
        keys=[key],
    )


def dumps(key: str, value: object) -> bytes:
    with pickling(key):
        return pickle.dumps(value, protocol=4)


def loads(key: str, pickled: bytes, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise refusal(key)
    with unpickling(key):
        return pickle.loads(pickled)


class StillPickled:
    """Unpickles as the value that `load` makes of it, and so only with `weights_only=False`."""

    def __init__(self, load: Callable[[bytes], Any], pickled: bytes) -> None:
        self._reduced = load, (pickled,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
