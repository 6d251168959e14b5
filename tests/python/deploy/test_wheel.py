"""Installs the package as users do, away from the checkout: `make wheel-test`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardkeep
from seaweed import KEYS
from servers import wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
README = ROOT / "README.md"

# Three copies of gRPC and its libraries meet here: ours, grpcio's, and the protobuf in PyTorch.
BESIDE_GRPCIO = """
import sys, grpc, torch, shardkeep
assert shardkeep.__file__.startswith(sys.prefix)
with shardkeep.connect("./checkpoints") as store, grpc.insecure_channel(store.address) as channel:
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == b"\\x08\\x01"
    model = store.read("quickstart/latest")["model"]
assert torch.equal(model["bias"], torch.load("out.pt")["bias"])
"""


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip(folder, "install", f"torch=={torch.__version__.partition('+')[0]}", "grpcio")
    pip(folder, "install", "ml_dtypes", "numpy")
    return folder


def pip(venv, *words):
    subprocess.run([venv / "bin/pip", "--quiet", *words], check=True)


def use(venv, folder):
    def run(program, *words):
        command = [venv / "bin" / program, *words]
        return subprocess.check_output(command, cwd=folder, env={"PATH": os.defpath}, text=True)

    run("python", "-c", re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1])
    assert "llama/step-900" in run("shardkeep", "ls", "llama", "--server=./checkpoints")
    assert "quickstart/step-20" in run("python", ROOT / "examples/quickstart.py")
    options = "--server=./checkpoints", "--keys=model", "--strip-prefix=model."
    run("shardkeep", "export", "quickstart/latest", "out.pt", *options)
    run("python", "-c", BESIDE_GRPCIO)
    (package,) = venv.glob("lib/*/site-packages/shardkeep")
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    return package


@pytest.fixture
def wheel(venv):
    """Installs the wheel in `venv`."""
    wheels = list(ROOT.glob("dist/*.whl"))
    if not wheels:
        pytest.skip("run `make wheel` first")
    pip(venv, "install", "--force-reinstall", "--no-deps", *wheels)


def test_the_wheel_needs_nothing_but_the_c_and_cpp_runtimes(venv, wheel, tmp_path):
    package = use(venv, tmp_path)

    binaries = [*package.glob("_core.*.so"), *package.with_suffix(".scripts").iterdir()]
    assert len(binaries) == 3
    assert not (package.parent / "bin").exists()
    linked = subprocess.check_output(["ldd", *binaries], text=True)
    outside = {
        name
        for name, path in re.findall(r"(\S+)\.so\S* => (\S+)", linked)
        if not path.startswith(str(venv))
    }
    assert "libc" in outside
    glibc = {"libc", "libm", "libpthread", "libresolv"}
    assert outside <= glibc | {"libgcc_s", "libstdc++", "libz", "libatomic"}


WITH_NUMPY = """
import importlib.util, ml_dtypes, numpy as np, shardkeep
assert not importlib.util.find_spec("torch")
weight = np.arange(12).reshape(3, 4).astype(ml_dtypes.bfloat16)
rows = np.zeros((2, 4), ml_dtypes.bfloat16)
np.savez("old.npz", bias=np.ones(3))
with shardkeep.connect("./checkpoints") as store:
    store.save("run/a", {"weight": weight, "rng": np.random.default_rng(7)})
    store.load("run/a", {"weight": shardkeep.Shard(rows, (3, 4), (1, 0))})
    assert store.read("run/a")["rng"].random() == np.random.default_rng(7).random()
    store.import_("old.npz", "run/b")
    assert store.read("run/b")["bias"].tolist() == [1, 1, 1]
assert rows.tolist() == weight[1:].tolist()
"""


def test_the_wheel_saves_and_loads_numpy_where_there_is_no_pytorch(tmp_path):
    wheels = list(ROOT.glob("dist/*.whl")) or pytest.skip("run `make wheel` first")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip(tmp_path / "venv", "install", *wheels)
    command = [tmp_path / "venv/bin/python", "-c", WITH_NUMPY]
    done = subprocess.run(
        command, cwd=tmp_path, env={"PATH": os.defpath}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_wheels_server_reaches_a_bucket(venv, wheel, bucket, tmp_path):
    ready, weight = tmp_path / "address", torch.randn(1 << 20)
    command = [venv / "bin/shardkeep-server", f"--data-dir={tmp_path}", *bucket.flags()]
    command += ["--listen=127.0.0.1:0", f"--address-file={ready}"]
    with subprocess.Popen(command, env=KEYS) as process:
        try:
            wait_until(lambda: ready.exists() or process.poll() is not None, "it serves")
            store = shardkeep.connect(ready.read_text().strip())
            store.save("run/a", {"weight": weight})
            assert torch.equal(store.read("run/a")["weight"], weight)
        finally:
            process.kill()
    assert sum(bucket.sizes("packs/").values()) > weight.nbytes / 2


def test_a_type_checker_sees_the_wheels_types(venv, wheel, tmp_path):
    command = [sys.executable, "-m", "mypy", f"--python-executable={venv}/bin/python"]
    command += ["-c", "import shardkeep; shardkeep.connect().latest(7)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert 'to "latest" of "Store" has incompatible type "int"' in done.stdout, done


def test_pip_builds_it_from_git(venv, tmp_path, monkeypatch):
    pip(venv, "uninstall", "--yes", "shardkeep")
    # With this name and warnings as errors, the compiler's cache already has most of the objects.
    monkeypatch.setenv("CXX", os.environ.get("CXX", "c++"))
    pip(venv, "install", "-Ccmake.define.SHARDKEEP_WERROR=ON", f"git+{ROOT.as_uri()}")
    use(venv, tmp_path)
