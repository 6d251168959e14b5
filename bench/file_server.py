"""An HTTP server of files. A GET waits for its file, so that nobody has to poll. Nothing is synced.

Run as `file_server.py FOLDER HOST`, it prints its port.
"""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CHUNK_BYTES = 1 << 20
WAIT_SECONDS = 120


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    folder: Path
    arrival = threading.Condition()

    def do_PUT(self) -> None:
        path, left = self.folder / Path(self.path).name, int(self.headers["Content-Length"])
        partial = path.with_name(f"{path.name}.partial")
        with partial.open("wb") as file:
            while chunk := self.rfile.read(min(left, CHUNK_BYTES)):
                left -= file.write(chunk)
        with self.arrival:
            partial.rename(path)
            self.arrival.notify_all()
        self._answer(0)

    def do_GET(self) -> None:
        path = self.folder / Path(self.path).name
        with self.arrival:
            self.arrival.wait_for(path.exists, WAIT_SECONDS)
        self._answer(path.stat().st_size)
        with path.open("rb") as file:
            self.connection.sendfile(file)

    def log_message(self, *_: object) -> None:
        pass

    def _answer(self, size_bytes: int) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(size_bytes))
        self.end_headers()


@contextlib.contextmanager
def file_server(folder: Path, host: str, under: Sequence[str]) -> Iterator[str]:
    """Gives the address of a server process. `under` is a command to run it with."""
    folder.mkdir()
    command = [*under, sys.executable, __file__, str(folder), host]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield f"{host}:{int(process.stdout.readline())}"
        finally:
            process.terminate()


def request(http: HTTPConnection, method: str, name: str, body: bytes | None = None) -> bytes:
    http.request(method, f"/{name}", body)
    return http.getresponse().read()


if __name__ == "__main__":
    Handler.folder = Path(sys.argv[1])
    with ThreadingHTTPServer((sys.argv[2], 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
