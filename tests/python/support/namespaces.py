"""Gives a test a network or a small disk of its own."""

import subprocess

import pytest


def unshare(flag, script):
    """A command that runs `script` in a new namespace, and then executes its arguments there."""
    command = ["unshare", "--map-root-user", flag, "sh", "-ec", f'{script}; exec "$@"', "-"]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs user namespaces")
    return command


def own_network():
    return unshare("--net", "ip link set lo up")


def beside(process, flag):
    """A command that executes its arguments in the namespace of `process`."""
    return ["nsenter", f"--target={process.pid}", "--user", flag, "--preserve-credentials"]
