"""Rewrites a pickle in protocol 2, the only one that PyTorch's restricted unpickler reads.

Nothing here is trusted: that unpickler still decides what the result may do. An instruction with no
equivalent is passed on, for it to refuse.
"""

import itertools
import pickle
import pickletools
import struct
from collections.abc import Callable
from typing import TypeAlias

# Takes the module and the name of a class or a function, and gives the one to use in its place.
Rename: TypeAlias = Callable[[str, str], tuple[str, str]]

_PROTOCOL_2 = pickle.PROTO + b"\x02"
_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_BYTES = ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8")
_MAX_NAME_LENGTH = 1024


def in_protocol_2(pickled: bytes, rename: Rename | None = None) -> bytes:
    if pickled.startswith(_PROTOCOL_2) and rename is None:
        return pickled
    rewriter = _Rewriter(rename or (lambda module, name: (module, name)))
    for (opcode, argument, start), (_, _, end) in itertools.pairwise(pickletools.genops(pickled)):
        rewriter.add(opcode.name, argument, pickled[start:end])
    return rewriter.finish()


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _bytes(data: bytes | bytearray) -> bytes:
    arguments = _text(data.decode("latin1")) + _text("latin1") + pickle.TUPLE2
    return _global("_codecs", "encode") + arguments + pickle.REDUCE


class _Rewriter:
    """Later protocols name a class by two strings on the stack, and the reader cannot pop any.

    So strings are held back until the next instruction shows what they are for.
    """

    def __init__(self, rename: Rename) -> None:
        self._rename = rename
        self._output = bytearray(_PROTOCOL_2)
        self._held: list[str] = []
        self._memo: dict[int, str | None] = {}  # The text, for those that could be a name.

    def add(self, opcode: str, argument: object, original: bytes) -> None:
        if opcode in _TEXTS and isinstance(argument, str):
            self._held.append(argument)
        elif opcode == "MEMOIZE":
            self._put(len(self._memo))
        elif opcode in ("BINPUT", "LONG_BINPUT") and isinstance(argument, int):
            self._put(argument)
        elif opcode in ("BINGET", "LONG_BINGET") and isinstance(argument, int):
            if (text := self._memo.get(argument)) is None:
                self._write(original)
            else:
                self._held.append(text)
        elif opcode == "STACK_GLOBAL" and len(self._held) >= 2:
            name, module = self._held.pop(), self._held.pop()
            self._write(_global(*self._rename(module, name)))
        elif opcode == "GLOBAL" and isinstance(argument, str):
            self._write(_global(*self._rename(*argument.split(" ", 1))))
        elif opcode in _BYTES and isinstance(argument, bytes):
            self._write(_bytes(argument))
        elif opcode == "BYTEARRAY8" and isinstance(argument, bytes | bytearray):
            call = _bytes(argument) + pickle.TUPLE1 + pickle.REDUCE
            self._write(_global("builtins", "bytearray") + call)
        elif opcode not in ("PROTO", "FRAME"):
            self._write(original)

    def finish(self) -> bytes:
        self._write(pickle.STOP)
        return bytes(self._output)

    def _put(self, index: int) -> None:
        if self._held and len(self._held[-1]) <= _MAX_NAME_LENGTH:
            self._memo[index] = self._held[-1]
        else:
            self._memo[index] = None
            self._write(pickle.LONG_BINPUT + struct.pack("<I", index))

    def _write(self, instructions: bytes) -> None:
        self._output += b"".join(map(_text, self._held)) + instructions
        self._held.clear()
