"""Runs a real SeaweedFS as the S3 store of tests and benchmarks, and looks into its bucket.

It imports only the standard library, so that the benchmarks can use it too.
"""

import atexit
import contextlib
import hashlib
import hmac
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode
from xml.etree import ElementTree

ROOT = Path(__file__).parents[3]
ACCESS_KEY, SECRET_KEY = "shardkeep-test", "not/a+real=secret"
BUCKET, REGION = "checkpoints", "us-east-1"
KEYS = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
MISSING = "needs SeaweedFS: put `weed` on the PATH, or install micromamba or conda to fetch it"


def find_weed():
    """The program, installed first if that is possible. Otherwise None."""
    path = f"{ROOT}/.tools/bin:{os.environ['PATH']}"
    if not shutil.which("weed", path=path) and any(map(shutil.which, ["micromamba", "conda"])):
        subprocess.run([ROOT / "scripts/install-tool", "weed", "seaweedfs"], check=True)
    return shutil.which("weed", path=path)


def environment(variables=KEYS):
    """This process's environment, with `variables` in place of the user's own AWS settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return kept | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
        **{name: str(value) for name, value in variables.items()},
    }


def authorization(method, target, headers, key=ACCESS_KEY, secret=SECRET_KEY, region=REGION):
    """The Signature Version 4 header that covers all of `headers`, whose names are lower case."""
    path, _, query = target.partition("?")
    query = urlencode(sorted(parse_qsl(query, keep_blank_values=True)), quote_via=quote)
    names = ";".join(sorted(headers))
    lines = [f"{name}:{headers[name]}" for name in sorted(headers)]
    request = "\n".join([method, path, query, *lines, "", names, headers["x-amz-content-sha256"]])
    scope = f"{headers['x-amz-date'][:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n"
    code = f"AWS4{secret}".encode()
    for step in *scope.split("/"), text + hashlib.sha256(request.encode()).hexdigest():
        code = hmac.digest(code, step.encode(), "sha256")
    return (
        f"AWS4-HMAC-SHA256 Credential={key}/{scope}, SignedHeaders={names}, Signature={code.hex()}"
    )


_reservations = contextlib.ExitStack()
atexit.register(_reservations.close)


def free_ports(host, count):
    """They stay bound, so that only a program that asks for one by number can listen on it."""
    sockets = [_reservations.enter_context(socket.socket()) for _ in range(count)]
    for it in sockets:
        it.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        it.bind((host, 0))
    return [it.getsockname()[1] for it in sockets]


class ObjectStore(contextlib.AbstractContextManager):
    """A real store at `address` that has one bucket, BUCKET, and accepts KEYS."""

    def request(self, method, target, body=b"", into=None):
        """The status and the body of the reply to a signed request. `into` takes the body."""
        headers = {
            "host": self.address,
            "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
        }
        headers["authorization"] = authorization(method, target, headers)
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request(method, target, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read() if into is None else reply.readinto(into)

    def new_prefix(self):
        return Prefix(self, f"tests/{uuid.uuid4().hex[:12]}")

    def __exit__(self, *_):
        self.stop()


class Seaweed(ObjectStore):
    """`under` is a command that ends by executing its arguments, in the network of `host`."""

    def __init__(self, root: Path, host="127.0.0.1", under=()):
        self.log = root / "weed.log"
        (root / "data").mkdir(parents=True)
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (root / "identities.json").write_text(json.dumps({"identities": [identity]}))
        parts = "master", "volume", "filer", "s3"
        listeners = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
        self._ports = dict(zip(listeners, free_ports("127.0.0.1", 8), strict=True))
        self.address = f"{host}:{self._ports['s3.port']}"
        self.endpoint = f"http://{self.address}"
        command = [*under, find_weed(), "server", "-dir=data", f"-ip={host}", f"-ip.bind={host}"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=30000"]
        command += ["-master.raftHashicorp", "-master.electionTimeout=500ms"]
        command += ["-volume.max=64", "-volume.minFreeSpace=100MiB"]
        command += ["-s3", "-s3.config=identities.json", "-s3.port.iceberg=0"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=root, env=environment({}), stdout=log, stderr=log
            )
        try:
            self._wait_until_writable()
        except BaseException:
            self.stop()
            raise

    def _wait_until_writable(self):
        deadline = time.monotonic() + 120
        # It takes one object at once, and then none until it has "warmed up" for 15 seconds.
        objects = [(f"/{BUCKET}/ready-{i}", bytes(1 << 16)) for i in range(3)]
        for target, body in (f"/{BUCKET}", b""), *objects:
            while True:
                with contextlib.suppress(OSError):
                    if self.request("PUT", target, body)[0] in (200, 409):
                        break
                alive = self.process.poll() is None and time.monotonic() < deadline
                assert alive, f"SeaweedFS did not start: {self.log.read_text()[-4000:]}"
                time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


class Prefix:
    """The part of the bucket that holds one store. Objects' names are relative to it."""

    def __init__(self, store, prefix):
        self.store, self.prefix = store, prefix
        self.url = f"s3://{BUCKET}/{prefix}"

    def flags(self, endpoint=None):
        """For a server, which also needs `environment()`."""
        return "--object-store", self.url, "--s3-endpoint", endpoint or self.store.endpoint

    def sizes(self, folder=""):
        """The size of each object whose name starts with `folder`."""
        query, sizes = {"list-type": 2, "prefix": f"{self.prefix}/{folder}"}, {}
        while True:
            target = f"/{BUCKET}?{urlencode(query, quote_via=quote)}"
            page = ElementTree.fromstring(self._ask("GET", target))
            for item in page.iterfind("{*}Contents"):
                name = item.findtext("{*}Key").removeprefix(f"{self.prefix}/")
                sizes[name] = int(item.findtext("{*}Size"))
            if page.findtext("{*}IsTruncated") != "true":
                return sizes
            query["continuation-token"] = page.findtext("{*}NextContinuationToken")

    def get(self, name, into=None):
        return self._ask("GET", f"/{BUCKET}/{self.prefix}/{name}", into=into)

    def put(self, name, content):
        self._ask("PUT", f"/{BUCKET}/{self.prefix}/{name}", content)

    def delete(self, name):
        self._ask("DELETE", f"/{BUCKET}/{self.prefix}/{name}")

    def _ask(self, method, target, body=b"", into=None):
        status, reply = self.store.request(method, target, body, into)
        assert status in (200, 204), f"{method} {target}: {status} {reply}"
        return reply
