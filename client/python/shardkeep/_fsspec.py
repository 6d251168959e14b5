"""Shows runs as directories and checkpoints as files, to frameworks that look before they save."""

from datetime import datetime
from typing import Any

from fsspec import AbstractFileSystem

from shardkeep._errors import NotFoundError
from shardkeep._results import CheckpointInfo
from shardkeep._store import store_at


class ListingFileSystem(AbstractFileSystem):
    """Lists shardkeep:// URLs. A checkpoint is not a stream of bytes, so nothing can be opened."""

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


def _file(url: str, info: CheckpointInfo) -> dict[str, Any]:
    return {"name": url, "type": "file", "size": info.logical_bytes}
