"""Runs the code in docs/guides/ as it is printed there."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
from compare import assert_same
from observations import WATCHED, scrape
from seaweed import free_ports
from servers import wait_until

GUIDES = Path(__file__).parents[3] / "docs/guides"


class Guide:
    """A guide's code blocks, and a shell in the current folder to run them in."""

    def __init__(self, page, server):
        text = (GUIDES / page).read_text()
        self._blocks = re.findall(r"^```\w+\n(.*?)^```", text, re.S | re.M)
        self._unused = set(self._blocks)
        self.block("export SHARDKEEP_SERVER=")  # The test's server takes this block's place.
        self._environment = os.environ | {
            "SHARDKEEP_SERVER": server.address,
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "PET_MASTER_ADDR": "127.0.0.1",
        }

    def block(self, containing):
        (block,) = (block for block in self._blocks if containing in block)
        self._unused.discard(block)
        return block

    def run(self, containing, *, succeeds=True, **environment):
        """Runs a block of shell commands, and returns all that they print."""
        (port,) = free_ports("127.0.0.1", 1)
        with subprocess.Popen(
            ["bash", "-ec", self.block(containing)],
            env=self._environment | {"PET_MASTER_PORT": str(port)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as shell:
            try:
                output, _ = shell.communicate(timeout=300)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGTERM)  # torchrun then ends its ranks.
                raise
        assert (shell.returncode == 0) == succeeds, output
        return output

    def execute(self, containing, **names):
        """Runs a block of Python in this process, and returns its variables."""
        exec(self.block(containing), names)
        return names

    def assert_every_block_ran(self):
        assert not self._unused


@pytest.fixture
def store(own_server, tmp_path, monkeypatch):
    """The guides' runs have fixed names, so each test has a server and a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDKEEP_SERVER", own_server.address)
    with shardkeep.connect(timeout=60) as store:
        yield store


# Goes before finetune.py's save, and gathers the weights without Shardkeep.
RECORD_WEIGHTS = """
weights = {key: value.full_tensor() for key, value in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, "trained.pt")
"""


def test_a_hub_model_is_trained_with_fsdp2_and_exported(own_server, store):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained("base-model", max_shard_size="20KB")
    Path("base-model/tokenizer_config.json").write_text("{}")

    guide = Guide("hub-model.md", own_server)
    guide.run("shardkeep import")
    program = guide.block("fully_shard")
    Path("finetune.py").write_text(program.replace("store.save(", RECORD_WEIGHTS + "store.save("))
    guide.run("torchrun")
    guide.run("shardkeep export")
    exported = guide.execute("from_pretrained")["model"].state_dict()
    guide.assert_every_block_ran()

    trained = torch.load("trained.pt")
    assert store.latest("llama").world_size == 2
    assert_same(dict(exported), {key: value.bfloat16() for key, value in trained.items()})
    assert Path("tuned-model/tokenizer_config.json").read_text() == "{}"

    # The same training with no sharding, from the weights as `transformers` loads them.
    model = LlamaForCausalLM.from_pretrained("base-model", dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    generators = [torch.Generator().manual_seed(rank) for rank in range(2)]
    for _ in range(3):
        tokens = torch.cat([torch.randint(101, (2, 16), generator=it) for it in generators])
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(trained, model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("language", ["sh", "python"])
def test_the_first_example_of_import_and_export_gives_the_whole_model(store, language):
    weights = {"model.norm.weight": torch.rand(3), "lm_head.weight": torch.rand(2, 3)}
    for folder in ("Llama-3.1-8B", "outputs/step-900"):
        Path(folder).mkdir(parents=True)
        save_file(weights, f"{folder}/model.safetensors")
        for name in "config.json", "tokenizer.json", "tokenizer_config.json":
            Path(folder, name).write_text("{}")
    page = (GUIDES.parent / "import-export.md").read_text()
    block = re.search(rf"^```{language}\n(.*?)^```", page, re.S | re.M)[1]
    if language == "sh":
        path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        subprocess.run(["bash", "-ec", block], env=os.environ | {"PATH": path}, check=True)
    else:
        exec(block, {"store": store, "shardkeep": shardkeep})
    expected = {key: value.bfloat16() for key, value in weights.items()}
    torch.testing.assert_close(load_file("llama-hf/model.safetensors"), expected, rtol=0, atol=0)


# Precedes train.py, and has SIGTERM arrive at exact points. $SIGNALS lists them for each rank.
SEND_SIGNALS = """
import json, os, signal, time
import torch.distributed
from torch.optim.optimizer import register_optimizer_step_pre_hook

plan = json.loads(os.environ["SIGNALS"])[int(os.environ["RANK"])]

def signal_torchrun(*_):
    if plan == f"through torchrun in step {step + 1}":
        os.kill(os.getppid(), signal.SIGTERM)
        while not signalled:
            time.sleep(0.01)

def all_reduce(flag, op, real=torch.distributed.all_reduce):
    real(flag, op)
    if plan == f"after the vote of step {step}":
        os.kill(os.getpid(), signal.SIGTERM)

register_optimizer_step_pre_hook(signal_torchrun)
torch.distributed.all_reduce = all_reduce
"""


def test_a_preempted_job_ends_as_an_uninterrupted_one_does(own_server, store):
    guide = Guide("preemption.md", own_server)
    program = guide.block("signal.SIGTERM")

    def finish():
        Path("train.py").write_text(program)
        guide.run("torchrun")
        return store.read("job/step-100")

    def preempt(*plans):
        Path("train.py").write_text(SEND_SIGNALS + program)
        output = guide.run("torchrun", succeeds=False, SIGNALS=json.dumps(plans))
        latest = store.latest("job")
        assert latest and f"resumes from step {latest.step}." in output, output
        return latest.step

    uninterrupted = finish()
    for info in store.list("job"):
        store.delete(info.name)

    assert preempt(None, "after the vote of step 7") == 8
    assert preempt("through torchrun in step 31", "after the vote of step 31") == 31
    assert_same(finish(), uninterrupted)
    assert [info.step for info in store.list("job")] == [8, 25, 31, 50, 75, 100]
    guide.assert_every_block_ran()


def test_fresh_weights_reach_a_worker_an_engine_and_another_site(
    start_server, tmp_path, monkeypatch
):
    server, other_site = start_server(*WATCHED), start_server(name="other")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDKEEP_SERVER", server.address)
    guide = Guide("fresh-weights.md", server)
    Path("train.py").write_text(guide.block("fully_shard"))
    Path("worker.py").write_text(guide.block("since=held") + "torch.save(model.state_dict(), 'w')")
    Path("evaluate.py").write_text(guide.block("store.label") + "print(best)")
    guide.run("shardkeep retention")
    with ThreadPoolExecutor() as pool:
        worker, evaluator = (pool.submit(guide.run, it) for it in ("worker.py", "evaluate.py"))
        wait_until(lambda: scrape(server)["followers"] == 2, "both are following")
        guide.run("torchrun")
    guide.run("shardkeep retention")  # Applies the scores that came after the last commit.
    engine = {}
    guide.execute("load_weights", model=SimpleNamespace(load_weights=engine.update))
    guide.run("shardkeep sync", OTHER_SITE=other_site.address)
    guide.assert_every_block_ran()

    with shardkeep.connect() as store, shardkeep.connect(other_site.address) as copy:
        assert "policy/step-10 took" in worker.result()
        assert_same(dict(torch.load("w")), store.read("policy/step-10")["model"])
        assert float(store.info("policy/prod").labels["loss"]) == float(evaluator.result())
        assert_same(
            dict(sorted(engine.items())), dict(sorted(store.read("policy/prod")["model"].items()))
        )
        kept = [(it.name, it.labels, it.tags) for it in store.list("policy")]
        assert 3 <= len(kept) <= 6 and all("loss" in labels for _, labels, _ in kept)
        assert [(it.name, it.labels, it.tags) for it in copy.list("policy")] == kept


def _trained(seed, *, sharded=False):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 16)).sum().backward()
    optimizer.step()
    return model, optimizer


def _save_with_dcp(folder):
    """Returns the whole tensors of the model and of the optimizer."""
    model, optimizer = _trained(3, sharded=True)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": 1000}, checkpoint_id=folder)
    return get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))


def test_old_checkpoints_are_imported_whole_and_in_order(own_server, store, ranks, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    released = {key: value.bfloat16() for key, value in _trained(1)[0].state_dict().items()}
    save_file(released, old / "step-80.safetensors")
    model, optimizer = _trained(2)
    pickled = {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict(), "step": 900}
    torch.save(pickled, old / "step-900.pt")
    weights, moments = ranks.run(2, _save_with_dcp, old / "step-1000")[0]

    def steps():
        return [info.step for info in store.list("llama")]

    guide = Guide("existing-checkpoints.md", own_server)
    guide.run("import old/*")
    assert steps() == [80, 900, 1000]
    assert "no damage" in guide.run("shardkeep verify")
    guide.execute("dcp_to_torch_save")

    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(store.read("llama/step-80"), released, **exactly)
    assert_same(store.read("llama/step-900"), pickled)
    resumed = guide.execute("store.load")
    assert resumed["state"]["step"] == 1000
    torch.testing.assert_close(resumed["model"].state_dict(), weights, **exactly)
    for name, parameter in resumed["model"].named_parameters():
        restored = resumed["optimizer"].state[parameter]
        torch.testing.assert_close(restored, moments["state"][name], **exactly)

    (tmp_path / "archive").mkdir()
    torch.save(pickled | {"step": 500}, "archive/step-500.pt")
    guide.run("shardkeep cp")
    assert steps() == [80, 900, 500, 1000]
    assert store.read("llama/latest")["step"] == 1000
    guide.assert_every_block_ran()

    # The guide's comparison must be able to fail.
    pickled["optimizer"]["state"][0]["exp_avg"][0, 0] += 1
    torch.save(pickled, old / "step-900.pt")
    with pytest.raises(AssertionError, match=r"step-900.*optimizer\.state\.0\.exp_avg"):
        guide.execute("dcp_to_torch_save")
