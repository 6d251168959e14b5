"""Runs the programs in examples/."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from command_line import CommandLine
from seaweed import free_ports

EXAMPLES = Path(__file__).parents[3] / "examples"


def python(*arguments, cwd=None):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(ranks, *arguments):
    (port,) = free_ports("127.0.0.1", 1)
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    python("-m", "torch.distributed.run", *options, *arguments)


def test_the_demo_resumes_bit_identical():
    output = python(EXAMPLES / "demo.py")
    assert "bit-identical" in output
    assert "step-20" in output.split("$ shardkeep ls")[-1]


def test_the_quick_start_carries_on_each_time(tmp_path):
    outputs = [python(EXAMPLES / "quickstart.py", cwd=tmp_path) for _ in range(2)]
    assert [output.count("quickstart/step-") for output in outputs] == [2, 4]


def test_the_drop_in_resumes_under_torchrun(server, store, run):
    torchrun(2, EXAMPLES / "dcp_drop_in.py", server.url(run))
    torchrun(1, EXAMPLES / "dcp_drop_in.py", server.url(run), "--resume")
    assert [(info.step, info.world_size) for info in store.list(run)] == [(3, 2), (6, 1)]
    assert store.read(f"{run}/latest")["optimizer"]["state"]["head.bias"]["step"] == 6


def test_readers_follow_by_deltas_and_the_best_version_is_tagged():
    output = python(EXAMPLES / "rl_weights.py")
    for reader in range(3):
        received = re.findall(rf"reader {reader} +received ([\d,]+) bytes, bit-identical", output)
        whole, *deltas = (int(it.replace(",", "")) for it in received)
        assert len(deltas) == 4 and max(deltas) < whole / 5
    losses = dict(re.findall(r"(\S+) +evaluator +loss ([\d.]+)", output))
    prod = re.search(r"policy/prod is (\S+),", output)[1]
    assert len(losses) == 5 and losses[prod] == min(losses.values(), key=float)


def readme_block(language, containing, page="README.md"):
    blocks = re.findall(rf"```{language}\n(.*?)```", (EXAMPLES.parent / page).read_text(), re.S)
    return next(block for block in blocks if containing in block)


def test_the_readme_runs_twice_and_exports_only_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        python("-c", readme_block("python", "shardkeep.connect"))
    cli = CommandLine("./checkpoints")
    _server, *commands, _gateway = readme_block("sh", "shardkeep export").splitlines()
    for command in commands:
        cli(*shlex.split(command)[1:])
    (weights,) = tmp_path.glob("out/*.safetensors")
    assert sorted(load_file(weights)) == ["bias", "weight"]


def test_the_numpy_page_runs(tmp_path):
    program = readme_block("python", "shardkeep.connect", "docs/numpy.md")
    assert python("-c", program + "print(rows.sum())", cwd=tmp_path) == "6.0\n"
