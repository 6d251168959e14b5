"""A cluster of hosts in network namespaces rides through kills, a partition and a new catalog."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from namespaces import own_network
from seaweed import MISSING, find_weed


@pytest.mark.slow
def test_saves_and_loads_survive_each_fault(tmp_path):
    if not find_weed():
        pytest.skip(MISSING)
    scenario = Path(__file__).parents[1] / "support/cluster_scenario.py"
    command = [*own_network(), sys.executable, "-u", scenario, tmp_path]
    with (tmp_path / "output").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        # It stays unreaped, so that its id is still that of its group.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        print(said := (tmp_path / "output").read_text())
    assert process.wait() == 0
    assert said.count(" survived ") == 6
