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
        if not any(map(shutil.which, ["micromamba", "conda"])):
            pytest.skip(f"put `{name}` on the PATH, or install micromamba or conda to fetch it")
        subprocess.run([ROOT / "scripts/install-tool", name, PACKAGES[name]], check=True)
    return shutil.which(name, path=path)


def promtool():
    """conda-forge has none. Debian's package is only unpacked, or it would start a server."""
    folder = ROOT / ".tools/promtool"
    path = f"{os.environ['PATH']}:{folder}/usr/bin"
    if not shutil.which("promtool", path=path) and shutil.which("apt-get"):
        folder.mkdir(parents=True, exist_ok=True)
        for package in "promtool", "prometheus":  # It has its own from Debian 13.
            if subprocess.run(["apt-get", "download", package], cwd=folder).returncode == 0:
                subprocess.run(["dpkg", "-x", max(folder.glob("*.deb")), folder], check=True)
                break
    return shutil.which("promtool", path=path) or pytest.skip("put `promtool` on the PATH")
