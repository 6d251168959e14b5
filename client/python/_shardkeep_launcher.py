"""The commands that pip installs. Each becomes a program that lies inside the package.

Only from there can the programs find a wheel's libraries, wherever pip has put it. This module is
outside the package, whose import would wait for NumPy.
"""

import os
import signal
import sys
from typing import NoReturn


def become(name: str) -> NoReturn:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("SHARDKEEP_PYTHON", sys.executable)
    os.execv(os.path.join(os.path.dirname(__file__), "shardkeep/_programs", name), sys.argv)


def command() -> NoReturn:
    become("shardkeep")


def server() -> NoReturn:
    become("shardkeep-server")
