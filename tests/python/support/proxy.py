"""A TCP proxy on loopback that delays, stalls, resets and damages what passes through it."""

import contextlib
import socket
import struct
import threading
import time


class Proxy:
    """The direction "up" is towards the server, and "down" is towards the client."""

    def __init__(self, server):
        self.delay_seconds = 0
        self.flowing = threading.Event()
        self.flowing.set()
        self.passed_bytes = {"up": 0, "down": 0}
        self.faults = []
        self.point_at(server)
        self._sockets = []
        self._lock = threading.RLock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def point_at(self, server):
        """For new connections."""
        self._server_port = int(server.address.rpartition(":")[2])

    def once(self, direction, condition, action):
        """Calls `action(chunk)` before the first chunk that meets `condition` is passed on.

        The action may change the chunk. Faults happen in the order in which they were set, and
        stay in `faults` until then.
        """
        self.faults.append((direction, condition, action))

    def after_bytes(self, direction, count, action):
        mark = self.passed_bytes[direction] + count
        self.once(direction, lambda _: self.passed_bytes[direction] >= mark, action)

    def reset(self, _chunk=None):
        """Breaks every open connection."""
        with self._lock:
            for end in self._sockets:
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    end.shutdown(socket.SHUT_RD)
                end.close()
            self._sockets = []

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()
        self.flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._lock:
                    self._connect(client)

    def _connect(self, client):
        try:
            server = socket.create_connection(("127.0.0.1", self._server_port))
        except OSError:
            client.close()
            return
        self._sockets += [client, server]
        for route in ("up", client, server), ("down", server, client):
            route[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=route, daemon=True).start()

    def _pump(self, direction, source, sink):
        with contextlib.suppress(OSError):
            while chunk := bytearray(source.recv(1 << 18)):
                with self._lock:
                    self.passed_bytes[direction] += len(chunk)
                    if self.faults and self.faults[0][0] == direction and self.faults[0][1](chunk):
                        self.faults.pop(0)[2](chunk)
                self.flowing.wait()
                time.sleep(self.delay_seconds)
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
