"""Runs Ceph on loopback, as a second real store: a monitor, one OSD and the RADOS gateway.

Unlike SeaweedFS, it syncs an upload before it answers.
"""

import contextlib
import subprocess
import uuid

from seaweed import ACCESS_KEY, BUCKET, SECRET_KEY, ObjectStore, environment, free_ports
from servers import wait_until

CONFIGURATION = """
[global]
fsid = {id}
mon host = v2:127.0.0.1:{monitor_port}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
run dir = {root}
crash dir = {root}
admin socket =
log file = {root}/$name.log
mon cluster log file = {root}/cluster.log
mon data = {root}/mon
mon data avail crit = 1
osd data = {root}/osd
osd pool default size = 1
osd pool default pg num = 4
osd pool default pgp num = 4
osd crush chooseleaf type = 0
bluestore block create = true
bluestore block size = 34359738368
rgw data = {root}
rgw frontends = beast endpoint={address} tcp_nodelay=1
rgw gc obj min wait = 0
rgw gc processor period = 10
"""


class Ceph(ObjectStore):
    def __init__(self, root):
        self._root, self._daemons = root, []
        monitor_port, port = free_ports("127.0.0.1", 2)
        self.address = f"127.0.0.1:{port}"
        self.endpoint = f"http://{self.address}"
        (root / "ceph.conf").write_text(
            CONFIGURATION.format(
                id=uuid.uuid4(), root=root, monitor_port=monitor_port, address=self.address
            )
        )
        (root / "osd").mkdir()
        self._options = {"cwd": root, "env": environment({"CEPH_CONF": root / "ceph.conf"})}
        try:
            self._assemble(monitor_port)
        except BaseException:
            self.stop()
            raise

    def _assemble(self, monitor_port):
        self._run(f"monmaptool --create --addv a [v2:127.0.0.1:{monitor_port}] monmap")
        self._run("ceph-mon --mkfs -i a --monmap monmap")
        self._start("ceph-mon -f -i a")
        osd = uuid.uuid4()
        self._run(f"ceph osd new {osd}")
        self._run(f"ceph-osd -i 0 --mkfs --osd-uuid {osd}")
        self._start("ceph-osd -f -i 0")
        keys = f"--access-key={ACCESS_KEY} --secret={SECRET_KEY}"
        self._run(f"radosgw-admin user create --uid=tests --display-name=tests {keys}")
        self._start("radosgw -f")
        wait_until(self._makes_the_bucket, "Ceph's gateway answers", seconds=120)

    def _makes_the_bucket(self):
        assert all(it.poll() is None for it in self._daemons), f"see the logs in {self._root}"
        with contextlib.suppress(OSError):
            return self.request("PUT", f"/{BUCKET}")[0] == 200

    def _run(self, command):
        subprocess.run(
            command.split(), stdout=subprocess.DEVNULL, check=True, timeout=120, **self._options
        )

    def _start(self, command):
        self._daemons.append(subprocess.Popen(command.split(), **self._options))

    def stop(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        (self._root / "osd/block").unlink(missing_ok=True)
