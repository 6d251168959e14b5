"""An HTTP proxy on loopback, in front of SeaweedFS, that fails in the ways that S3 can."""

import contextlib
import http.client
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from seaweed import authorization


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    """The names of `headers` are lower case. `status` is that of the reply, once there is one."""

    method: str
    target: str
    headers: dict
    body: bytes
    status: int | None = None

    def matches(self, method, folder):
        return self.method == method and f"/{folder}" in self.target.partition("?")[0]


def error(status, code):
    text = f"<Error><Code>{code}</Code><Message>Made by the test.</Message></Error>"
    return Reply(status, f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'.encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def _serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.get("content-length", 0))
        request = Request(self.command, self.path, headers, self.rfile.read(length))
        reply = self.server.answer(request) if len(request.body) == length else None
        request.body = None
        if reply is None:
            self.close_connection = True
            return
        request.status = reply.status
        self.send_response_only(reply.status)
        for name, value in ({"content-length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = _serve

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    """Serves `answer(request)`, which returns a Reply, or None to close the connection."""

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class S3Proxy(Service):
    """A request goes to the first fault that matches it, or else to `usual`."""

    def __init__(self, store, tls=None):
        self.usual = self.forward
        self.faults = []
        self.requests = []
        self._store = store
        self._lock = threading.Lock()
        super().__init__(tls)

    def once(self, method, folder, action):
        """Has `action(request)` answer one request. The fault stays in `faults` until then."""
        self.faults.append((method, folder, action))

    def hold(self, method, folder):
        """Gives two events: one says that a request is being held, and the other lets it go on."""
        held, release = threading.Event(), threading.Event()

        def wait(request):
            held.set()
            release.wait(60)
            return self.forward(request)

        self.once(method, folder, wait)
        return held, release

    def seen(self, method, folder):
        return [it for it in self.requests if it.matches(method, folder)]

    def go_down(self):
        self.usual = lambda _: None

    def come_back(self):
        self.usual = self.forward
        time.sleep(0.05)  # A server that has just given up fails requests at once for a moment.

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            fault = next((it for it in self.faults if request.matches(*it[:2])), None)
            if fault:
                self.faults.remove(fault)
        return fault[2](request) if fault else self.usual(request)

    def forward(self, request):
        connection = http.client.HTTPConnection(self._store.address, timeout=60)
        with contextlib.closing(connection):
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # It may refuse early.
                connection.request(request.method, request.target, request.body, request.headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("transfer-encoding", None)
            return Reply(reply.status, reply.read(), headers)

    def forward_changed(self, request, without=None):
        """Signs the request afresh with the bucket's own key, less one header."""
        headers = {k: v for k, v in request.headers.items() if k not in ("authorization", without)}
        signed = {k: v for k, v in headers.items() if k == "host" or k.startswith("x-amz-")}
        headers["authorization"] = authorization(request.method, request.target, signed)
        return self.forward(Request(request.method, request.target, headers, request.body))

    def break_off(self, request, sent_bytes):
        """Passes on only the beginning of the body, as a sender that is killed does."""
        connection = http.client.HTTPConnection(self._store.address, timeout=60)
        with contextlib.closing(connection):
            body = request.body[:sent_bytes]
            connection.request(request.method, request.target, body, request.headers)
            connection.sock.shutdown(socket.SHUT_WR)
            connection.sock.recv(1)  # The store is done with it.

    def lose_reply(self, request):
        self.forward(request)
