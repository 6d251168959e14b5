"""Installs the package as users do, away from the checkout: `make wheel-test`."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import shardkeep
from seaweed import environment
from servers import Server, wait_until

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
    folder = tmp_path_factory.mktemp("venv") / "with a space"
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


def install_the_wheel(python, *options, env=None):
    """pip picks the one that fits, and takes nothing of that name from an index."""
    if not list(ROOT.glob("dist/*.whl")):
        pytest.skip("run `make wheels` first")
    command = [python, "-m", "pip", "--quiet", "install", *options]
    subprocess.run([*command, "ml_dtypes", "numpy", "typing-extensions"], check=True, env=env)
    own = "--no-index", f"--find-links={ROOT}/dist", "--force-reinstall", "--no-deps", "shardkeep"
    subprocess.run([*command, *own], check=True, env=env)


@pytest.fixture
def wheel(venv):
    install_the_wheel(venv / "bin/python")


def test_the_wheel_needs_nothing_but_the_c_and_cpp_runtimes(venv, wheel, tmp_path):
    package = use(venv, tmp_path)

    binaries = [*package.glob("_core.*.so"), *(package / "_programs").iterdir()]
    assert len(binaries) == 3
    assert not (package.parent / "bin").exists()
    linked = subprocess.check_output(["ldd", *binaries], text=True)
    outside = {
        name
        for name, path in re.findall(r"(\S+)\.so\S* => (.+)", linked)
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


def assert_works_with_numpy(python, scripts, folder, **variables):
    """Nothing of the installation is on the PATH."""

    def run(*command):
        environment = {"PATH": os.defpath} | variables
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    run(python, "-c", WITH_NUMPY)
    run(scripts / "shardkeep", "import", "old.npz", "run/c", "--server=./checkpoints")
    assert "run/c" in run(scripts / "shardkeep", "ls", "run", "--server=./checkpoints")
    assert "rates" in run(scripts / "shardkeep-server", "check", "--data-dir=checkpoints")


def conda_python(folder, *packages):
    conda = shutil.which("micromamba") or shutil.which("conda") or pytest.skip("needs conda")
    command = [conda, "create", "-yq", "-p", folder, "--override-channels", "-c", "conda-forge"]
    subprocess.run([*command, *packages], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_a_wheel_fits_each_python_and_needs_no_pytorch(tmp_path, version):
    python = conda_python(tmp_path / "conda", f"python={version}", "pip", "xxhash")
    install_the_wheel(python)
    assert_works_with_numpy(python, python.parent, tmp_path)


def test_the_wheel_installs_for_one_user(tmp_path):
    python = conda_python(tmp_path / "conda", "python=3.12", "pip")
    home = {"PYTHONUSERBASE": str(tmp_path / "a home")}
    install_the_wheel(python, "--user", env=os.environ | home)
    assert_works_with_numpy(python, tmp_path / "a home/bin", tmp_path, **home)


def test_the_wheel_runs_on_the_runtimes_of_rhel_9(tmp_path):
    """conda-forge's sysroot has AlmaLinux 9's glibc."""
    python = conda_python(tmp_path / "conda", "python=3.12", "pip")
    install_the_wheel(python)
    old = tmp_path / "old"
    conda_python(old, "sysroot_linux-64=2.34", "libstdcxx-ng=11")
    glibc = old / "x86_64-conda-linux-gnu/sysroot/lib64"
    assert b"GLIBCXX_3.4.30" not in (old / "lib/libstdc++.so.6").read_bytes()
    under = [glibc / "ld-linux-x86-64.so.2", "--library-path", f"{glibc}:{old}/lib"]
    under += ["--preload", old / "lib/libstdc++.so.6"]
    (path,) = tmp_path.glob("conda/lib/python3.12/site-packages/shardkeep/_programs/*-server")
    server = Server(tmp_path / "server", under=under, path=path, env={"LD_BIND_NOW": "1"})
    program = f"""
import numpy, platform, shardkeep
assert platform.libc_ver() == ("glibc", "2.34")
store = shardkeep.connect("{server.address}")
store.save("run/a", dict(w=numpy.arange(1 << 20)))
assert store.read("run/a")["w"][-1] == (1 << 20) - 1
"""
    try:
        subprocess.run([*under, python, "-c", program], env={}, check=True)
        listing = [*under, path.with_name("shardkeep"), "ls", "run", "--server", server.address]
        assert b"run/a" in subprocess.check_output(listing, env={"LD_BIND_NOW": "1"})
    finally:
        server.stop()
    assert all("manylinux_2_34" in it.name for it in ROOT.glob("dist/*.whl"))


def test_a_build_from_source_works_with_the_xxhash_of_conda(server, run, tmp_path):
    version = sysconfig.get_python_version()
    python = conda_python(tmp_path / "conda", f"python={version}", "xxhash")
    program = f"""
import numpy, shardkeep
shardkeep.connect("{server.address}").save("{run}/a", dict(w=numpy.arange(1 << 20)))
assert "{tmp_path}/conda/lib/libxxhash" in open("/proc/self/maps").read()
"""
    path = f"{ROOT}/client/python:{sysconfig.get_path('purelib')}"
    subprocess.run([python, "-c", program], env={"PYTHONPATH": path}, check=True)
    assert shardkeep.connect(server.address).read(f"{run}/a")["w"][-1] == (1 << 20) - 1


def test_the_wheels_server_reaches_a_bucket(venv, wheel, bucket, tmp_path):
    ready, weight = tmp_path / "address", torch.randn(1 << 20)
    command = [venv / "bin/shardkeep-server", f"--data-dir={tmp_path}", *bucket.flags()]
    command += ["--listen=127.0.0.1:0", f"--address-file={ready}"]
    with subprocess.Popen(command, env=environment()) as process:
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
