"""The hub's own client, downloading from the gateway and from nginx."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from bench.harness import (
    MIB,
    PROGRAMS,
    TCP_ONLY,
    Row,
    Sample,
    Server,
    interleave,
    process_figure,
    scratch,
    timed,
    weights,
)
from huggingface_hub.utils import disable_progress_bars

import shardkeep

REPOSITORY = "team/llama"
DOWNLOADS = 16

NGINX = """
daemon off;
user root;
worker_processes auto;
pid {root}/nginx.pid;
events {{}}
http {{
  access_log off;
  sendfile on;
  client_body_temp_path {root}; proxy_temp_path {root}; fastcgi_temp_path {root};
  uwsgi_temp_path {root}; scgi_temp_path {root};
  server {{
    listen 127.0.0.1:{port};
    add_header X-Repo-Commit {sha};
    location /api/models/{repository}/revision/ {{ root {root}; try_files /info.json =404; }}
    location /api/models/{repository}/tree/ {{ root {root}; try_files /tree.json =404; }}
    location /{repository}/resolve/{sha}/ {{ alias {root}/files/; }}
  }}
}}
"""


@contextlib.contextmanager
def running(*command: object) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def gateway(server: Server) -> Iterator[tuple[str, int]]:
    """Gives its HOST:PORT and its process's id."""
    words = "web", server.address, "--listen=127.0.0.1:0", "--json"
    with running(PROGRAMS / "shardkeep", *words) as process:
        yield json.loads(process.stdout.readline())["url"].removeprefix("http://"), process.pid


@contextlib.contextmanager
def nginx_copy_of(address: str, root: Path) -> Iterator[str]:
    """Serves the gateway's own answers from files."""
    huggingface_hub.snapshot_download(
        REPOSITORY, endpoint=f"http://{address}", local_dir=root / "files", token=False
    )
    for file, route in ("info.json", "revision"), ("tree.json", "tree"):
        connection = http.client.HTTPConnection(address)
        connection.request("GET", f"/api/models/{REPOSITORY}/{route}/main")
        (root / file).write_bytes(connection.getresponse().read())
    sha = json.loads((root / "info.json").read_text())["sha"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = NGINX.format(root=root, port=port, sha=sha, repository=REPOSITORY)
    (root / "nginx.conf").write_text(settings)
    with running(nginx_program(root), "-e", "stderr", "-c", root / "nginx.conf") as process:
        while process.poll() is None and not (root / "nginx.pid").exists():
            time.sleep(0.01)
        yield f"127.0.0.1:{port}"


def nginx_program(root: Path) -> Path:
    """Debian's is only unpacked, because installing it would start a server."""
    if installed := shutil.which("nginx"):
        return Path(installed)
    subprocess.run(["apt-get", "-qq", "download", "nginx"], cwd=root, check=True)
    subprocess.run(["dpkg", "-x", *root.glob("nginx_*.deb"), root / "package"], check=True)
    return root / "package/usr/sbin/nginx"


def snapshot(address: str, cache: Path) -> Sample:
    shutil.rmtree(cache, ignore_errors=True)
    return timed(
        lambda: huggingface_hub.snapshot_download(
            REPOSITORY, endpoint=f"http://{address}", cache_dir=cache, token=False
        )
    )


def discard(address: str, path: str) -> int:
    connection, buffer = http.client.HTTPConnection(address), bytearray(MIB)
    connection.request("GET", path)
    response = connection.getresponse()
    return sum(iter(lambda: response.readinto(buffer), 0))


def run(rounds: int) -> Iterator[Row]:
    disable_progress_bars()
    state = weights(64, (4096, 2048))
    size = sum(it.nbytes for it in state.values())
    for path, flags in ("TCP", [TCP_ONLY]), ("same host", []):
        with scratch() as root, Server(root / "store", *flags) as server:
            files = {"config.json": b"{}", "tokenizer.json": b" " * MIB}
            shardkeep.connect(server.address).save(f"{REPOSITORY}/1", {"model": state}, files=files)
            with gateway(server) as (ours, pid), nginx_copy_of(ours, root) as theirs:
                work = f"snapshot_download, {path}"
                contenders = {
                    name: lambda address=address, root=root: snapshot(address, root / "cache")
                    for name, address in (("gateway", ours), ("nginx", theirs))
                }
                results = interleave(work, rounds, contenders)
                yield from (it for it in results.rates(size) if it.unit == "GB/s")
                yield results.speedup("gateway", "nginx", at_least=0.8)

                sha = json.loads((root / "info.json").read_text())["sha"]
                file = f"/{REPOSITORY}/resolve/{sha}/model.safetensors"
                with ThreadPoolExecutor(DOWNLOADS) as pool:
                    start = time.perf_counter()
                    got = list(pool.map(discard, [ours] * DOWNLOADS, [file] * DOWNLOADS))
                    rate = sum(got) / 1e9 / (time.perf_counter() - start)
                if set(got) != {(root / "files/model.safetensors").stat().st_size}:
                    raise RuntimeError("a download ended early")
                work, peak = (
                    f"{DOWNLOADS} downloads, {path}",
                    process_figure(pid, "status", "VmHWM"),
                )
                yield Row(work, "all together", "GB/s", [rate])
                yield Row(work, "the gateway's peak memory", "MiB", [peak / 1024], at_most=512)
