#!python
"""Becomes the program of this script's name. The programs are inside the package, which is the only
place from which they can find a wheel's libraries, wherever pip has put it.
"""

import os
import signal
import sys
from importlib.util import find_spec


def main() -> None:
    name = os.path.basename(os.path.realpath(__file__))
    package = find_spec("shardkeep")  # An import would wait for NumPy.
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("SHARDKEEP_PYTHON", sys.executable)
    for folder in (package and package.submodule_search_locations) or []:
        if os.path.exists(program := os.path.join(folder, "_programs", name)):
            os.execv(program, sys.argv)
    sys.exit(f"{name}: {sys.executable} has no shardkeep package with this program in it")


main()
