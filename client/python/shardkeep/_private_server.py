"""A server for one directory, shared by the processes of this host that use it.

Each user holds a shared lock on `private/users.lock`. The server exits once it can lock that file
exclusively, so it goes when the last user does, however that one ends. It listens on a socket in
`private/`, which only the directory's owner can enter.
"""

import fcntl
import os
import shutil
import socket
import subprocess
import sysconfig
import threading
import time
import weakref
from pathlib import Path

from shardkeep._errors import DeadlineExceededError, UnavailableError

_POLL_SECONDS = 0.005
_LOG_TAIL_BYTES = 2000


class PrivateServer:
    """This process's hold on the server of a directory. Starts the server if there is none."""

    def __init__(self, directory: Path, timeout: float) -> None:
        self._directory = directory
        self._private = directory / "private"
        self._descriptors: list[int] = []
        self.release = weakref.finalize(self, _close_all, self._descriptors)
        self.release.atexit = False  # Saves may still be pending then.
        try:
            self._private.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A socket's path is limited to about 100 bytes. This one is short for any directory.
            folder = self._hold(os.open(self._private, os.O_RDONLY | os.O_DIRECTORY))
            self._socket = f"/proc/{os.getpid()}/fd/{folder}/socket"
            self.address = f"unix:{self._socket}"
            self._join(time.monotonic() + timeout)
        except BaseException as error:
            self.release()
            if isinstance(error, OSError):
                raise UnavailableError(f"cannot serve {str(directory)!r}: {error}") from error
            raise

    def _hold(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return descriptor

    def _join(self, deadline: float) -> None:
        users = self._hold(os.open(self._private / "users.lock", os.O_RDWR | os.O_CREAT))
        # A server on its way out holds the exclusive lock until it is gone.
        self._lock(users, fcntl.LOCK_SH, deadline)
        with (self._private / "start.lock").open("w") as start:
            self._lock(start.fileno(), fcntl.LOCK_EX, deadline)
            if not self._is_listening():
                self._start(deadline)

    def _lock(self, descriptor: int, mode: int, deadline: float) -> None:
        while True:
            try:
                return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                self._pause(deadline)

    def _is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self._socket) == 0

    def _start(self, deadline: float) -> None:
        ready, log = self._private / "address", self._private / "server.log"
        ready.unlink(missing_ok=True)
        command = [find_program("shardkeep-server"), "--data-dir", str(self._directory)]
        command += ["--listen", "unix:socket", "--address-file", str(ready)]
        command += ["--exit-when-unused", str(self._private / "users.lock")]
        with log.open("w") as output:
            # In a session of its own, so that Ctrl-C leaves it up for a last save.
            process = subprocess.Popen(
                command,
                cwd=self._private,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="shardkeep-reaper", daemon=True).start()
        while not ready.exists():
            if process.returncode is not None:
                tail = log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()
                raise UnavailableError(f"cannot serve {str(self._directory)!r}: {tail}")
            self._pause(deadline)

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise DeadlineExceededError(
                f"the server of {str(self._directory)!r} did not start in time; "
                "see private/server.log there"
            )
        time.sleep(_POLL_SECONDS)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def find_program(name: str) -> str:
    """Looks beside this Python first, where the package installs its programs, then on PATH."""
    path = shutil.which(
        name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )
    if path is None:
        raise UnavailableError(f"cannot find {name} beside this Python or on PATH")
    return os.path.abspath(path)
