"""Stops a save at a known point: when its rank has joined and is reading a tensor to send it."""

import contextlib
import threading
from unittest import mock

import torch

from shardkeep._torch.memory import Copier


def interruptible(value, size=4):
    """A tensor that a save reads through Python, because it is lazily conjugated."""
    return torch.full([size], complex(value)).conj()


@contextlib.contextmanager
def while_sending(action):
    """Calls `action` each time that a save reads an `interruptible` tensor."""
    fetch = Copier.fetch

    def interrupted(*args):
        action()
        fetch(*args)

    with mock.patch.object(Copier, "fetch", interrupted):
        yield


@contextlib.contextmanager
def held_while_sending():
    """Gives two events: one says that a save is being held, and the other lets it go on."""
    reached, release = threading.Event(), threading.Event()

    def hold():
        reached.set()
        assert release.wait(60)

    try:
        with while_sending(hold):
            yield reached, release
    finally:
        release.set()
