"""Finds the programs that check the files in deploy/, or that run beside a server."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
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


def unpacked(name, *packages):
    """A program from the first of these Debian packages that exists.

    The package is only unpacked, because installing it would start a server.
    """
    folder = ROOT / ".tools" / name
    path = f"{os.environ['PATH']}:{folder}/usr/bin:{folder}/usr/sbin"
    if not shutil.which(name, path=path) and shutil.which("apt-get"):
        folder.mkdir(parents=True, exist_ok=True)
        for package in packages:
            if subprocess.run(["apt-get", "download", package], cwd=folder).returncode == 0:
                subprocess.run(["dpkg", "-x", max(folder.glob("*.deb")), folder], check=True)
                break
    return shutil.which(name, path=path) or pytest.skip(f"put `{name}` on the PATH")


def promtool():
    """conda-forge has none. It has a package of its own from Debian 13."""
    return unpacked("promtool", "promtool", "prometheus")
