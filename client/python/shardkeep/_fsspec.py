"""Shows runs as directories, and checkpoints as the files that `torch.save` would have written."""

import io
from datetime import datetime
from typing import Any

import torch
from fsspec import AbstractFileSystem

from shardkeep._calls.read import read
from shardkeep._errors import InvalidArgumentError, NotFoundError
from shardkeep._results import CheckpointInfo
from shardkeep._state import values
from shardkeep._state.keys import Selection
from shardkeep._store import store_at


class CheckpointFileSystem(AbstractFileSystem):
    """Lists and reads shardkeep:// URLs. A checkpoint is no stream of bytes, so writing raises."""

    protocol = "shardkeep"

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        return str(path)  # The rest of the URL would not say which server it is on.

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        store, run = store_at(path)
        folder = path.rstrip("/")
        files = [_file(folder + info.name.removeprefix(run), info) for info in store.list(run)]
        return files if detail else [file["name"] for file in files]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        store, name = store_at(path)
        if not name.endswith("/latest") and store.latest(name):
            return {"name": path, "type": "directory", "size": 0}
        try:
            if "/" in name:
                return _file(path, store.info(name))
        except NotFoundError:
            pass
        raise FileNotFoundError(path)

    def exists(self, path: str, **_: Any) -> bool:
        # The base class would take a server that is down to mean "no".
        try:
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    def modified(self, path: str) -> datetime:
        store, name = store_at(path)
        return store.info(name).commit_time

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        """The base class's other ways to read and to write all come here."""
        if mode != "rb":
            # Not a PermissionError, which Lightning would swallow.
            raise InvalidArgumentError(
                f"cannot write {path} as a file. For Lightning's checkpoints, give the Trainer "
                "plugins=[shardkeep.lightning.CheckpointIO()] or one of that module's strategies, "
                "and keep logs in a local folder. Otherwise use Store.save"
            )
        store, name = store_at(path)
        try:
            with store._open(name, None, None) as incoming:
                incoming.decode = values.decode_for_torch_save
                state = read(incoming, Selection(None))
        except NotFoundError as error:
            raise FileNotFoundError(f"{path}: {error}") from error
        file = io.BytesIO()
        torch.save(self.as_saved(state), file)
        file.seek(0)
        return file

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        raise InvalidArgumentError(f"cannot copy {path1} as a file; use Store.copy")

    def _rm(self, path: str) -> None:
        raise InvalidArgumentError(f"cannot remove {path} as a file; use Store.delete")

    def as_saved(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """Lets a framework undo what its plug-in did to a state before saving it."""
        return state


def _file(url: str, info: CheckpointInfo) -> dict[str, Any]:
    return {"name": url, "type": "file", "size": info.logical_bytes}
