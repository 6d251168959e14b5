"""Trainers in processes of their own: killed, resumed, and spread over ranks."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import huggingface_hub
import peft
import pytest
import transformers

import trainer_jobs
from trainer_jobs import llama, sums


@pytest.fixture(scope="module")
def launch():
    """Importing transformers takes seconds, so every rank is forked from one process that has."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *args, **options: pool.submit(trainer_jobs.launch, *args, **options).result()


def assert_survives_a_kill(launch, tmp_path, url, step, **options):
    unbroken = launch(1, tmp_path / "stock", None, save_strategy="no", **options)
    assert launch(1, tmp_path / "first", url, kill_after=step, **options) == [-signal.SIGKILL]
    assert launch(1, tmp_path / "second", url, resume=True, **options) == unbroken
    assert {path.name for path in tmp_path.glob("*/*")} <= {"README.md"}  # TRL's model card.


@pytest.mark.parametrize("kind", ["full", "lora", "sft"])
def test_a_killed_job_resumes_with_the_losses_of_an_unbroken_one(
    launch, tmp_path, server, store, run, kind
):
    assert_survives_a_kill(launch, tmp_path, server.url(run), 4, kind=kind)
    parents = [info.parent for info in store.list(run)]
    assert parents == [None, None] + [f"{run}/checkpoint-4"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_hub_model_survives_a_kill(launch, tmp_path, server, store, run, kind):
    try:
        folder = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["model.safetensors", "*.json"]
        )
    except OSError as error:
        pytest.skip(f"the hub is unreachable: {error}")
    options = {"max_steps": 4, "learning_rate": 1e-4, "save_total_limit": 1}
    assert_survives_a_kill(
        launch, tmp_path, server.url(run), 2, kind=kind, hub_model=folder, **options
    )
    (info,) = store.list(run)
    assert info.parent == f"{run}/checkpoint-2"
    assert (info.logical_bytes < 10e6) == (kind == "lora")
    store.delete(info.name)


def test_each_rank_of_ddp_gets_its_own_random_state_back(launch, tmp_path, server, store, run):
    options = {"per_device_train_batch_size": 3, "eval_strategy": "steps", "eval_steps": 2}
    options |= {"load_best_model_at_end": True}
    unbroken = launch(2, tmp_path / "stock", None, **options)
    assert launch(2, tmp_path / "first", server.url(run), **options) == unbroken
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(store.read_files(f"{run}/latest"))
    on_one_rank = [
        launch(1, tmp_path / "alone", url, resume=f"{source}/checkpoint-8", **options)
        for url, source in [(None, tmp_path / "stock"), (server.url(f"{run}/1"), server.url(run))]
    ]
    assert on_one_rank[0] == on_one_rank[1]
    store.import_(tmp_path / "stock/checkpoint-4", f"{run}/old/checkpoint-4")
    for name in f"{run}/checkpoint-4", f"{run}/old/checkpoint-4":
        again, resume = server.url(f"{run}/again"), server.url(name)
        assert launch(2, tmp_path / "second", again, resume=resume, **options) == unbroken
        for info in store.list(f"{run}/again"):
            store.delete(info.name)


class EveryRankWrites(transformers.Trainer):
    def _save(self, output_dir, state_dict=None):
        rank = str(self.args.process_index)
        self.model.save_pretrained(output_dir)
        for name in "shared", f"of-{rank}":
            Path(output_dir, name).write_text(rank)


def test_a_file_that_several_ranks_write_is_stored_once(launch, tmp_path, server, store, run):
    options = {"cls": EveryRankWrites, "per_device_train_batch_size": 3, "max_steps": 4}
    unbroken = launch(2, tmp_path, server.url(run), **options)
    files = store.read_files(f"{run}/latest")
    assert [files[name] for name in ("shared", "of-0", "of-1")] == [b"0", b"0", b"1"]
    resume = server.url(f"{run}/checkpoint-2")
    assert launch(2, tmp_path, server.url(f"{run}/again"), resume=resume, **options) == unbroken


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_sharded_job_resumes_from_two_ranks_on_three(launch, tmp_path, server, store, run, kind):
    def train(ranks, url, **options):
        options |= {"per_device_train_batch_size": 6 // ranks, "max_steps": 7, "save_steps": 4}
        options |= {"eval_strategy": "steps", "eval_steps": 4}
        if kind == "full":  # Shards bypass a subclass's `_save`.
            options["cls"] = EveryRankWrites
        return launch(ranks, tmp_path, url, kind=kind, sharded=True, **options)[0]

    losses, weights = train(2, None, save_strategy="no")
    assert train(2, server.url(run)) == (losses, weights)
    resumed = train(3, server.url(f"{run}/three"), resume=server.url(f"{run}/checkpoint-4"))
    # Three ranks add up the gradients in another order.
    assert resumed == (pytest.approx(losses, abs=1e-5), pytest.approx(weights, abs=1e-4))

    entries = store.inspect(
        f"{run}/three/latest", keys="*up_proj.weight" if kind == "full" else "*lora_B*"
    )
    shards = {len(it.shards) for it in entries if it.type.shape}
    assert shards == {3}
    store.export(f"{run}/three/latest", tmp_path / "out", "hf")
    if kind == "full":
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert model.config.architectures == ["LlamaForCausalLM"]
    else:
        model = peft.PeftModel.from_pretrained(llama(), tmp_path / "out")
    assert sums(model.state_dict().values()) == resumed[1]
