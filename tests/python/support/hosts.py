"""Hosts on a switch, each a network namespace. For a process that has a network of its own."""

import os
import subprocess
from pathlib import Path

from servers import wait_until


def shell(command, under=()):
    subprocess.run([*under, *command.split()], check=True)


def make_switch():
    """This process is then host 254."""
    shell("ip link add switch type bridge")
    shell("ip address add 10.0.0.254/24 dev switch")
    shell("ip link set switch address 02:00:00:00:00:fe up")


class Host:
    """`under` is a command that executes its arguments there. `rate` limits its link."""

    def __init__(self, number, rate=None):
        self.ip = f"10.0.0.{number}"
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "3600"])
        pid, ours = self._holder.pid, os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{pid}/ns/net") != ours, "it has a network")
        self.under = ["nsenter", f"--target={pid}", "--net"]
        self._port = f"port{pid}"
        card = f"eth0 address 02:00:00:00:00:{number:02x} netns {pid}"
        shell(f"ip link add {self._port} type veth peer name {card}")
        shell(f"ip link set {self._port} master switch up")
        for command in f"address add {self.ip}/24 dev eth0", "link set eth0 up", "link set lo up":
            shell(f"ip {command}", self.under)
        for device, under in ((self._port, ()), ("eth0", self.under)) if rate else ():
            shell(f"tc qdisc add dev {device} root tbf rate {rate} burst 256kb latency 50ms", under)

    def cut_off(self):
        """Packets vanish in both directions, and neither end is told."""
        shell(f"ip link set {self._port} nomaster")

    def reconnect(self):
        shell(f"ip link set {self._port} master switch")

    def traffic_bytes(self):
        lines = Path("/proc/self/net/dev").read_text().splitlines()
        (figures,) = (it.partition(":")[2].split() for it in lines if f"{self._port}:" in it)
        return int(figures[0]) + int(figures[8])
