"""Another CMake project builds against the installed C++ client."""

import subprocess
from pathlib import Path

import torch

import shardkeep
from servers import program

EXAMPLE = Path(__file__).parents[3] / "examples/cpp"


def test_the_example_builds_against_an_installation_and_reshards(server, run, tmp_path):
    built = Path(program("shardkeep-server")).resolve().parents[1]
    for arguments in [
        ["--install", built, "--component", "development", "--prefix", "staged"],
        ["-E", "rename", "staged", "installed"],
        ["-S", EXAMPLE, "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/installed"],
        ["--build", "build"],
    ]:
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)

    printed = subprocess.check_output([tmp_path / "build/reshard", server.address, f"{run}/a"])
    assert printed.split() == [b"2", b"4", b"6"]
    weight = shardkeep.connect(server.address).read(f"{run}/a")["weight"]
    assert torch.equal(weight, torch.tensor([[1.0, 2], [3, 4], [5, 6]]))
