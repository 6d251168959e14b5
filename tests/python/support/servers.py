"""Runs the real server for tests."""

import shutil
import subprocess
import sysconfig
import time
from pathlib import Path


def program(name):
    """The path of a program that the build put in this Python's environment."""
    path = shutil.which(name, path=sysconfig.get_path("scripts"))
    assert path, f"{name} is not built: run `make build`"
    return path


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


class Server:
    """A server process on loopback. It keeps its directory and address across restarts.

    `under` is a command that ends by executing its arguments, such as prlimit. Bytes go over TCP,
    as they do between hosts, unless `same_host` is set.
    """

    has_direct_channel = True

    def __init__(
        self,
        root: Path,
        *flags,
        under=(),
        same_host=False,
        env=None,
        listen="127.0.0.1:0",
        path=None,
    ):
        self.data_dir = root / "data"
        self.log = root / "server.log"
        self.address = listen
        self._address_file = root / "address"
        self._flags = flags if same_host else (*flags, "--no-same-host")
        self._flags += () if self.has_direct_channel else ("--no-direct",)
        self._under, self._env = under, env
        self._path = path or program("shardkeep-server")
        root.mkdir(parents=True, exist_ok=True)
        self.start()

    def launch(self, *more_flags):
        """Does not wait for it to serve."""
        self._address_file.unlink(missing_ok=True)
        command = [self._path, "--data-dir", self.data_dir, *self._flags]
        command += ["--listen", self.address, "--address-file", self._address_file, *more_flags]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._under, *command], stdout=log, stderr=log, env=self._env
            )

    def start(self, *more_flags):
        self.launch(*more_flags)
        wait_until(
            lambda: self._address_file.exists() or self.process.poll() is not None, "it serves"
        )
        assert self.process.poll() is None, self.log.read_text()
        self.address = self._address_file.read_text().strip()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Shuts it down gracefully. A server that had crashed fails the test."""
        self.process.terminate()
        try:
            assert self.process.wait(timeout=30) == 0, self.log.read_text()[-4000:]
        finally:
            self.kill()

    def rebuild(self):
        """Makes the catalog of a stopped server again, from its log."""
        command = [self._path, "rebuild", "--data-dir", self.data_dir]
        subprocess.run(command, check=True, capture_output=True)

    def url(self, name):
        return f"shardkeep://{self.address}/{name}"

    def flip_a_bit_of(self, tensor):
        """Damages the stored copy of a small tensor of random numbers."""
        data = tensor.numpy().tobytes()
        (pack,) = (
            p
            for p in (self.data_dir / "packs").rglob("*")
            if p.is_file() and data in p.read_bytes()
        )
        content = bytearray(pack.read_bytes())
        content[content.index(data) + len(data) // 2] ^= 1
        pack.write_bytes(content)
