"""A TCP relay that passes every byte on after a fixed time, with no limit on those in flight.

It stands in for a long link, since not every kernel has netem. gRPC's windows and ours span it.
TCP's own do not.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue


class DelayLine(contextlib.ExitStack):
    def __init__(self, server: str, round_trip_seconds: float) -> None:
        super().__init__()
        self._port, self._seconds = int(server.rpartition(":")[2]), round_trip_seconds / 2
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.passed_bytes = 0
        self._start(self._accept)

    @staticmethod
    def _start(work: Callable[..., None], *arguments: object) -> None:
        def until_closed() -> None:
            with contextlib.suppress(OSError):
                work(*arguments)

        threading.Thread(target=until_closed, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client = self.enter_context(self._listener.accept()[0])
            server = self.enter_context(socket.create_connection(("127.0.0.1", self._port)))
            for source, sink in (client, server), (server, client):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
                self._start(self._receive, source, line)
                self._start(self._deliver, line, sink)

    def _receive(self, source: socket.socket, line: SimpleQueue[tuple[float, bytes]]) -> None:
        while chunk := source.recv(1 << 20):
            self.passed_bytes += len(chunk)
            line.put((time.monotonic() + self._seconds, chunk))

    def _deliver(self, line: SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
        while True:
            due, chunk = line.get()
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            sink.sendall(chunk)
