"""Speaks the direct channel as docs/protocol.md describes it, one frame at a time."""

import contextlib
import socket

from wire import Code, message

PREFACE = b"Shardkeep direct 1\r\n\r\n\r\n"
CODES = {code.value[0]: code for code in Code}


def prefix(kind, head_bytes, payload_bytes=0):
    return kind + head_bytes.to_bytes(3, "big") + payload_bytes.to_bytes(4, "big")


def frame(kind, head=b"", payload=b""):
    return prefix(kind, len(head), len(payload)) + head + payload


def call(method, token=None, **fields):
    authorization = b"" if token is None else f"Bearer {token}".encode()
    asked = message("DirectCall", method=method.encode(), authorization=authorization, **fields)
    return frame(b"C", asked.SerializeToString())


def request(type_name, payload=b"", **fields):
    return frame(b"M", message(type_name, **fields).SerializeToString(), payload)


class Direct:
    """`tls` is an ssl.SSLContext."""

    def __init__(self, address, tls=None, preface=PREFACE):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout=20)
        self.socket.sendall(preface)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._file.close()
        self.socket.close()

    def send(self, *frames):
        self.socket.sendall(b"".join(frames))

    def receive(self):
        """The kind, head and payload of the next frame that is no welcome or heartbeat."""
        while True:
            start = self._file.read(8)
            assert len(start) == 8, "the server closed the connection"
            head = self._file.read(int.from_bytes(start[1:4], "big"))
            payload = self._file.read(int.from_bytes(start[4:], "big"))
            if start[:1] not in b"WH":
                return start[:1], head, payload

    def reply(self, type_name):
        kind, head, payload = self.receive()
        assert kind == b"M", head
        return message(type_name).FromString(head), payload

    def outcome(self):
        """The call's status code and message. Replies that come first are dropped."""
        while (received := self.receive())[0] != b"E":
            pass
        status = message("ErrorStatus").FromString(received[1])
        return CODES[status.code], status.message.decode()

    def rest(self):
        """All that the server sends until it closes the connection."""
        with contextlib.suppress(ConnectionError):
            return self._file.read()
        return b""
