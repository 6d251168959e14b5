"""Finds the programs that check the files in deploy/."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "docker-compose": "docker-compose",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "kubectl": "kubernetes-client",
}


def tool(name):
    """The program's path. Installs it if need be, and skips the test if there is no way to."""
    path = f"{ROOT}/.tools/bin:{os.environ['PATH']}"
    if not shutil.which(name, path=path):
        if name not in PACKAGES:
            pytest.skip(f"put `{name}` on the PATH: conda-forge does not have it")
        if not any(map(shutil.which, ["micromamba", "conda"])):
            pytest.skip(f"put `{name}` on the PATH, or install micromamba or conda to fetch it")
        subprocess.run([ROOT / "scripts/install-tool", name, PACKAGES[name]], check=True)
    return shutil.which(name, path=path)
