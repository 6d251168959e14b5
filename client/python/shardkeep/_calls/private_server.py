"""A server for one directory, shared by the processes of this host that use it."""

import os
import shutil
import sysconfig
from pathlib import Path

from shardkeep import _core
from shardkeep._errors import UnavailableError


def join(directory: Path, timeout: float) -> _core.PrivateServer:
    """This process's hold on the server of a directory. Starts the server if there is none."""
    return _core.PrivateServer(directory, find_program("shardkeep-server"), timeout)


def find_program(name: str) -> str:
    """An installed package has its programs inside. `make build` puts them beside its Python."""
    own = [str(Path(_core.__file__).with_name("_programs")), sysconfig.get_path("scripts")]
    path = shutil.which(name, path=os.pathsep.join([*own, *os.get_exec_path()]))
    if path is None:
        raise UnavailableError(f"cannot find {name} beside this Python or on PATH")
    return os.path.abspath(path)
