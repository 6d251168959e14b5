"""Does the `shardkeep` command's imports and exports in the formats that need Python.

The two talk over a socket, in lines of JSON. The command sends one request, so that no secret shows
among this process's arguments. It gets back any number of {"done_bytes", "total_bytes"}, then a
{"result"} or a gRPC {"code", "message"}. To cancel, it shuts down its side of the socket.
"""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import threading
from typing import Any

from shardkeep import _core, _errors, _formats
from shardkeep._pickles.source import Progress

_CODES: dict[type[Exception], int] = {
    _errors.InvalidArgumentError: 3,
    _errors.UnsafeValueError: 3,
    _errors.DeadlineExceededError: 4,
    _errors.NotFoundError: 5,
    _errors.AlreadyExistsError: 6,
    _errors.PermissionDeniedError: 7,
    _errors.ResourceExhaustedError: 8,
    _errors.FailedPreconditionError: 9,
    _errors.AbortedError: 10,
    _errors.UnavailableError: 14,
    _errors.DataLossError: 15,
    _errors.Error: 2,
}


def main(descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)

    def send(**message: object) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    def progress(done_bytes: int, total_bytes: int) -> None:
        send(done_bytes=done_bytes, total_bytes=total_bytes)

    with contextlib.suppress(KeyboardInterrupt, ConnectionError):
        request = json.loads(channel.makefile("rb").readline())
        _interrupt_on_shutdown(channel)
        try:
            method = {"import": _import, "export": _export}[request["method"]]
            send(
                result=method(_core.Client(**request["connect"]), progress, **request["arguments"])
            )
        except _errors.Error as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            send(code=code, message=str(error).encode(errors="replace").decode())


def _interrupt_on_shutdown(channel: socket.socket) -> None:
    """Raises KeyboardInterrupt once, when the command cancels or dies.

    Ctrl-C reaches both processes. It is ignored here, or a second interrupt could cut short the
    cleaning up.
    """

    def watch() -> None:
        with contextlib.suppress(ConnectionError):
            channel.recv(1)
        os.kill(os.getpid(), signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _import(
    client: _core.Client,
    progress: Progress,
    *,
    path: str,
    name: str,
    allow_pickle: bool,
    timeout: float,
    add_prefix: str = "",
    **save_options: Any,
) -> dict[str, Any]:
    options = _core.SaveOptions()
    for field, value in save_options.items():
        setattr(options, field, value)
    found = _formats.survey(_decode_path(path), None)
    report = _formats.import_(
        client, found, name, options, add_prefix, allow_pickle, timeout, progress
    )
    return {"notes": report.notes}


def _export(
    client: _core.Client,
    progress: Progress,
    *,
    path: str,
    name: str,
    allow_pickle: bool,
    timeout: float,
    **arguments: Any,
) -> dict[str, Any]:
    path = _decode_path(path)
    options = _formats.export_options(path, **arguments)
    return dataclasses.asdict(
        _formats.export(client, name, path, options, allow_pickle, timeout, progress)
    )


def _decode_path(hexadecimal: str) -> str:
    return os.fsdecode(bytes.fromhex(hexadecimal))
