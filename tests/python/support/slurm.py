"""Runs a real Slurm of two nodes, in a network of its own. It needs root."""

import contextlib
import subprocess

from servers import wait_until

CONFIGURATION = """
ClusterName=tests
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=60
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821 CPUs=2
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822 CPUs=2
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
"""
# Slurm skips IPv4 unless some interface other than loopback has an address.
START = """
hostname localhost
ip link set lo up
ip link add spare type veth peer name other
ip address add 192.0.2.1/32 dev spare
ip link set spare up
slurmd -N one
slurmd -N two
slurmctld -D &
wait
"""


class Slurm(contextlib.AbstractContextManager):
    def __init__(self, root, environment):
        (root / "slurm.conf").write_text(CONFIGURATION.format(root=root))
        (root / "state").mkdir()
        self._environment = environment | {"SLURM_CONF": str(root / "slurm.conf")}
        # Whatever a job leaves running ends with the first process of the namespace.
        spaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *spaces, "sh", "-ec", START], env=self._environment
        )
        wait_until((root / "slurmctld.pid").exists, "Slurm starts")
        wait_until(lambda: self("sinfo", "-hNo%T").split() == ["idle"] * 2, "the nodes are idle")

    def __call__(self, *command, cwd="/"):
        """Runs a command on the login node, and returns what it prints."""
        spaces = f"/proc/{self._process.pid}/ns"
        inside = ["nsenter", f"--net={spaces}/net", f"--uts={spaces}/uts"]
        return subprocess.check_output(
            [*inside, *command], env=self._environment, cwd=cwd, text=True, timeout=120
        ).strip()

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
