"""What the DCP Writer and Reader share."""

import inspect
import os
import threading
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.utils import _DistWrapper

from shardkeep._calls.connection import (
    Connection,
    Target,
    checked_name,
    checked_timeout,
    is_url,
    shared_connection,
    split_url,
)
from shardkeep._calls.member import Caller
from shardkeep._errors import InvalidArgumentError

# The attached file that carries a custom planner's `Metadata.planner_data`.
PLANNER_DATA_FILE = ".dcp-planner-data"

# Enough for DCP's decorators and for subclasses that call super().
_FRAMES_TO_SEARCH = 8


def dcp_locals() -> dict[str, Any]:
    """The variables of the DCP step that is calling this plug-in, or nothing if none is.

    DCP never tells a plug-in its process group, and `no_dist=True` looks just like rank 0. Its
    plans are no channel either: they are cached, or never exchanged. But the ranks must meet at the
    server, and guessing wrong would hang them, so this reads DCP's own `_DistWrapper`.
    """
    frame = inspect.currentframe()
    found: dict[str, Any] = {}
    for _ in range(_FRAMES_TO_SEARCH):
        frame = frame and frame.f_back
        if frame is None:
            break
        if frame.f_globals.get("__package__") != __package__:
            found = frame.f_locals | found
            if any(type(value) is _DistWrapper for value in frame.f_locals.values()):
                return found
    return {}


def overrides(planner: object, stock: type, *methods: str) -> bool:
    """Whether a planner does any of these steps its own way."""
    return any(
        getattr(getattr(planner, method, None), "__func__", None) is not getattr(stock, method)
        for method in methods
    )


class PlugIn:
    """A checkpoint's location and who calls on it. Can be pickled to another process.

    `dcp.async_save` drives a plug-in from a new thread each time, and the calls may overlap. So
    whatever belongs to one call lives in `_call`, which is thread-local.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None,
        server: Target,
        group: ProcessGroup | None,
        timeout: float,
    ) -> None:
        self._server = server
        self._group = group
        self._timeout = checked_timeout(timeout)
        self._call = threading.local()
        self._url = None if url is None else self._checked(url)

    @property
    def checkpoint_id(self) -> str | None:
        return getattr(self._call, "url", self._url)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_url(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._url = self._call.url = self._checked(checkpoint_id)

    def __getstate__(self) -> dict[str, Any]:
        # DCP's helper process has a group of its own, with the same ranks.
        return vars(self) | {"_call": None, "_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _call=threading.local())

    def _checked(self, url: str | os.PathLike[str]) -> str:
        """A bare RUN/NAME keeps the server of the last URL."""
        if is_url(url):
            self._server = split_url(url)[0] or self._server
        return os.fspath(url)

    def _locate(self) -> tuple[Target, str]:
        url = vars(self._call).pop("url", self._url)
        if url is None:
            raise InvalidArgumentError("give the checkpoint's URL here or as checkpoint_id")
        server, name = split_url(url) if is_url(url) else (None, url)
        return server or self._server, checked_name(name)

    def _connection(self, server: Target) -> Connection:
        return shared_connection(server, self._timeout)

    def _caller(self, outside_dcp: Caller) -> Caller:
        if self._group is not None:
            return Caller(group=self._group)
        for value in dcp_locals().values():
            if type(value) is _DistWrapper:
                return Caller(group=value.group) if value.use_dist else Caller(alone=True)
        return outside_dcp
