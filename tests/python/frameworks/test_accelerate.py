"""Accelerate's `save_state` and `load_state`, with its own folders as the oracle."""

import json
import os
import random
import runpy
import signal
import warnings
from collections import ChainMap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import shardkeep
from compare import assert_same
from layouts import mesh_of
from ranks import Ranks

BATCHES = 8  # In an epoch, on two ranks.


@pytest.fixture(scope="module")
def ranks():
    """Accelerate keeps its state in singletons, so it stays out of the shared pool."""
    pool = Ranks()
    yield pool
    pool.close()


def new_accelerator(*, attached=True, project=None, stateful=True, **options):
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils import ProjectConfiguration

    import shardkeep.accelerate

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(OMP_NUM_THREADS="1", MASTER_PORT="0")  # The process group exists already.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    warnings.simplefilter("error", shardkeep.CheckpointWarning)
    accelerator = Accelerator(
        cpu=True,
        dataloader_config=DataLoaderConfiguration(
            use_stateful_dataloader=stateful, use_seedable_sampler=True, data_seed=7
        ),
        project_config=ProjectConfiguration(**project or {}),
        **options,
    )
    assert accelerator.num_processes == dist.get_world_size()
    if attached:
        shardkeep.accelerate.attach(accelerator)
    return accelerator


def whole(node):
    """A copy of a state, with its shards gathered."""
    if isinstance(node, dict):
        return {name: whole(node[name]) for name in sorted(node)}
    if isinstance(node, list):
        return [whole(item) for item in node]
    if isinstance(node, DTensor):
        return node.full_tensor()
    return node.clone() if isinstance(node, torch.Tensor) else node


class Progress:
    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Job:
    """Its losses depend on every kind of state that Accelerate saves."""

    def __init__(self, seed, *, sharded=False, **options):
        self.accelerator = accelerator = new_accelerator(gradient_accumulation_steps=2, **options)
        self.save, self.load = accelerator.save_state, accelerator.load_state
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        torch.manual_seed(seed)
        norm = nn.LayerNorm(7) if sharded else nn.BatchNorm1d(7)
        self.body = nn.Sequential(nn.Linear(5, 7), norm, nn.Dropout(0.3), nn.Linear(7, 4))
        self.head = nn.Linear(4, 4)
        if sharded:
            for module in self.body[0], self.body, self.head:
                fully_shard(module, mesh=mesh_of("dp"))
        optimizers = [
            torch.optim.AdamW(self.body.parameters(), lr=0.01),
            torch.optim.SGD(self.head.parameters(), lr=0.01, momentum=0.9),
        ]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: 0.95**step)
        data = torch.arange(BATCHES * 8 * 5.0).view(-1, 5).sin()
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True)
        # `evaluation_mode` keeps Accelerate from wrapping a sharded model in DDP.
        self.models = [
            accelerator.prepare_model(it, evaluation_mode=sharded) for it in (self.body, self.head)
        ]
        *self.optimizers, self.scheduler, self.loader = accelerator.prepare(
            *optimizers, scheduler, loader
        )
        self.progress = Progress()
        accelerator.register_for_checkpointing(self.progress)
        parameters = [*self.body.parameters(), *self.head.parameters()]
        assert {isinstance(it, DTensor) for it in parameters} == {sharded}
        for set_seed in random.seed, np.random.seed, torch.manual_seed:
            set_seed(100 * seed + dist.get_rank())

    def train(self, until, after_step=lambda step: None):
        losses = self.progress.losses
        while len(losses) < until:
            self.loader.set_epoch(len(losses) // BATCHES)
            # Making an iterator draws a seed for the workers, which an unbroken epoch does not.
            with torch.random.fork_rng():
                batch = next(batches := iter(self.loader))
            while batch is not None:
                self.step(batch)
                after_step(len(losses))
                batch = next(batches, None) if len(losses) < until else None
        return losses

    def step(self, batch):
        with self.accelerator.accumulate(*self.models):
            noise = random.random() + np.random.normal()
            loss = (self.models[1](self.models[0](batch)) - noise).square().mean()
            self.accelerator.backward(loss)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.scheduler.step()
        self.progress.losses.append(self.accelerator.reduce(loss.detach(), "mean").item())

    def shared_state(self):
        parts = self.body, self.head, *self.optimizers, self.scheduler, self.accelerator.scaler
        return whole([*(it.state_dict() for it in parts), self.progress.losses])

    def draws(self):
        return random.random(), np.random.normal(), torch.rand(2)


def unbroken_losses(sharded):
    return Job(0, sharded=sharded, attached=False).train(until=2 * BATCHES + 2)


def train_until_killed(url, sharded):
    def after_step(step):
        if step % 6 == 0:
            job.save(f"{url}/step-{step}")
        if step == 15:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    job = Job(0, sharded=sharded)
    job.train(until=2 * BATCHES + 2, after_step=after_step)


def resumed_losses(url, sharded):
    job = Job(1, sharded=sharded)
    job.load(f"{url}/latest")
    assert len(job.progress.losses) == 12  # In the middle of the second epoch.
    return job.train(until=2 * BATCHES + 2)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fully_shard"])
def test_a_killed_job_resumes_with_the_losses_of_an_unbroken_one(ranks, server, run, sharded):
    unbroken = ranks.run(2, unbroken_losses, sharded)
    ranks.run(2, train_until_killed, server.url(run), sharded, dying=(0, 1))
    assert ranks.run(2, resumed_losses, server.url(run), sharded) == unbroken
    assert len(set(unbroken[0])) == 2 * BATCHES + 2


def compare_with_a_folder(url, folder):
    job = Job(0)
    job.train(until=3)  # Between two steps of the optimizer, so that `accelerator.step` matters.
    assert job.save(url) == url
    assert job.save(folder) == folder
    dist.barrier()
    outcomes = []
    for seed, source in enumerate([url, folder], 1):
        job = Job(seed)
        job.load(source)
        assert job.accelerator.step == 3
        outcomes.append([job.shared_state(), job.draws(), job.train(until=BATCHES + 2)])
    assert_same(*outcomes)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_url_restores_what_a_folder_does(ranks, server, name, tmp_path, world_size):
    ranks.run(world_size, compare_with_a_folder, server.url(name), tmp_path)


def save_sharded(url):
    job = Job(0, sharded=True)
    job.train(until=4)
    job.save(url)
    return job.shared_state()


def load_resharded(url):
    job = Job(1, sharded=True)
    with pytest.warns(shardkeep.CheckpointWarning, match="'dataloader'.*starts from its beginning"):
        job.load(url)
    moments = job.optimizers[0].state[job.body[0].weight]["exp_avg"]
    assert moments.placements == job.body[0].weight.placements
    state = job.shared_state()
    job.train(until=6)
    assert not torch.equal(job.shared_state()[0]["0.weight"], state[0]["0.weight"])
    return state, len(moments.to_local())


def test_a_sharded_job_resumes_on_three_ranks(ranks, server, store, name):
    saved, _ = ranks.run(2, save_sharded, server.url(name))
    loaded = ranks.run(3, load_resharded, server.url(name))
    for state, _ in loaded:
        assert_same(state, saved)
    assert [rows for _, rows in loaded] == [3, 3, 1]
    (moments,) = store.inspect(name, keys="optimizer.state.0.weight.exp_avg")
    assert [shard.rank for shard in moments.shards] == [0, 1]


def under_the_plugin(url, version, saves):
    """On a CPU, Accelerate would ignore its FSDP plug-in, so this puts it in place by hand."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    def note(*lists_and_folder):
        offered.append(lists_and_folder[-2])

    offered, accelerator = [], new_accelerator()
    for state in accelerator.state, PartialState():
        state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, **({"use_orig_params": True} if version == 1 else {})
    )
    accelerator.register_save_state_pre_hook(note)
    accelerator.register_load_state_pre_hook(note)
    torch.manual_seed(version)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 4))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if version == 2:
        assert all(isinstance(it, DTensor) for it in model.parameters())
    else:
        assert isinstance(model, FullyShardedDataParallel)
    if saves:
        accelerator.backward(model(torch.randn(2, 5)).sum())
        optimizer.step()
        accelerator.save_state(url)
    else:
        accelerator.load_state(url)
    assert offered == [[]]
    options = StateDictOptions(full_state_dict=True)
    weights, moments = get_state_dict(model, optimizer.optimizer, options=options)
    return whole([weights, moments["state"]])


@pytest.mark.parametrize(("saved", "loaded"), [(1, 2), (2, 1)])
def test_the_fsdp_plugin_reshards_between_its_versions(ranks, server, name, saved, loaded):
    state, _ = ranks.run(2, under_the_plugin, server.url(name), saved, True)
    assert_same(ranks.run(3, under_the_plugin, server.url(name), loaded, False), [state] * 3)


def with_zero(url, saves):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    accelerator = new_accelerator()
    model = accelerator.prepare(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    optimizer = accelerator.prepare_optimizer(zero, device_placement=False)
    if saves:
        accelerator.backward(model(torch.randn(2, 3)).sum())
        optimizer.step()
        accelerator.save_state(url)
    else:
        accelerator.load_state(url)
    held = zero.optim.state
    return {name: held[it] for name, it in model.named_parameters() if it in held}


def test_a_zero_optimizer_reshards_under_ddp(ranks, server, name):
    saved = ChainMap(*ranks.run(2, with_zero, server.url(name), True))
    loaded = ChainMap(*ranks.run(3, with_zero, server.url(name), False))
    assert len(saved) == 4
    assert_same(whole(dict(loaded)), whole(dict(saved)))


def save_and_load_with_hooks(url):
    """As diffusers' scripts do: the hooks take over a model, and the main process writes it."""

    def save_head(models, weights, folder):
        if dist.get_rank() == 0:
            Path(folder, "head").mkdir()
            torch.save(weights.pop(), f"{folder}/head/weights.pt")
        Path(folder, f"rank-{dist.get_rank()}.json").write_text(json.dumps(len(models)))

    def load_head(models, folder):
        models.pop().load_state_dict(torch.load(f"{folder}/head/weights.pt"))
        seen.extend(sorted(path.name for path in Path(folder).iterdir()))

    seen, job = [], Job(0)
    job.accelerator.register_save_state_pre_hook(save_head)
    job.train(until=2)
    job.save(url)
    saved = job.shared_state()
    job = Job(1)
    job.accelerator.register_load_state_pre_hook(load_head)
    job.load(url)
    assert seen == ["head", "rank-0.json", "rank-1.json"]
    return saved, job.shared_state()


def test_hooks_keep_their_files_and_take_over_models(ranks, server, store, name):
    (saved, first), (_, second) = ranks.run(2, save_and_load_with_hooks, server.url(name))
    assert_same([first, second], [saved, saved])
    assert "model" in store.read(name) and "model_1" not in store.read(name)


def save_sharded_with_hooks(url):
    saving = Job(0, sharded=True)
    saving.train(until=2)
    saving.save(f"{url}/plain")
    saving.accelerator.register_save_state_pre_hook(lambda *_: None)
    saving.save(f"{url}/hooked")
    saved = saving.shared_state()

    loading = Job(1, sharded=True)
    loading.load(f"{url}/hooked")
    assert_same(loading.shared_state(), saved)

    loading = Job(1, sharded=True)
    models = loading.shared_state()[:2]
    loading.accelerator.register_load_state_pre_hook(lambda models, _: models.clear())
    loading.load(f"{url}/plain")
    assert_same(loading.shared_state(), models + saved[2:])


def test_sharded_models_pass_through_hooks(ranks, server, run):
    ranks.run(2, save_sharded_with_hooks, server.url(run))


def fail_in_a_hook(url):
    accelerator = new_accelerator()
    hook = accelerator.register_save_state_pre_hook(lambda *_: 1 / (1 - dist.get_rank()))
    expected = ZeroDivisionError if dist.get_rank() else shardkeep.AbortedError
    with pytest.raises(expected, match="division by zero"):
        accelerator.save_state(f"{url}/failed")
    hook.remove()
    accelerator.save_state(f"{url}/next")


def test_a_hook_that_fails_on_one_rank_fails_the_save_on_all(ranks, server, store, run):
    ranks.run(2, fail_in_a_hook, server.url(run))
    assert [info.name for info in store.list(run)] == [f"{run}/next"]


def save_from_the_main_process(url):
    job = Job(0, stateful=False)
    job.train(until=2)
    if job.accelerator.is_main_process:
        job.save(url, alone=True, labels={"loss": 0.5})
    dist.barrier()
    saved, job = job.shared_state(), Job(1, stateful=False)
    job.load(url)
    return saved, job.shared_state()


def test_the_main_process_can_save_alone(ranks, server, store, name):
    (saved, first), (_, second) = ranks.run(2, save_from_the_main_process, server.url(name))
    assert_same([first, second], [saved, saved])
    assert store.info(name).labels == {"loss": "0.5"}


def save_automatically(url, steps):
    project = {"project_dir": url, "automatic_checkpoint_naming": True, "total_limit": 2}
    job = Job(0, project=project)
    if steps[0] > 2:
        job.load()
        assert len(job.progress.losses) == steps[0] - 2
    job.train(until=steps[-1], after_step=lambda step: step in steps and job.save())


def save_without_resuming(url):
    project = {"project_dir": url, "automatic_checkpoint_naming": True, "total_limit": 1}
    with pytest.raises(shardkeep.Error, match="checkpoint_0 would follow checkpoint_4"):
        new_accelerator(project=project).save_state()


def test_automatic_names_go_on_after_a_resume_and_keep_to_the_limit(ranks, server, store, run):
    def names():
        return [info.name.removeprefix(f"{run}/") for info in store.list(run)]

    store.save(f"{run}/mine", {})
    ranks.run(2, save_automatically, server.url(run), [2, 4, 6])
    assert names() == ["mine", "checkpoint_1", "checkpoint_2"]
    store.pin(f"{run}/checkpoint_1")
    store.save(f"{run}/mine", {}, overwrite=True)  # The latest is now not Accelerate's.
    ranks.run(2, save_automatically, server.url(run), [8, 10])
    assert names() == ["checkpoint_1", "mine", "checkpoint_3", "checkpoint_4"]
    ranks.run(2, save_without_resuming, server.url(run))
    assert names() == ["checkpoint_1", "mine", "checkpoint_3", "checkpoint_4"]


def save_without_the_right_to_delete(url):
    project = {"project_dir": url, "automatic_checkpoint_naming": True, "total_limit": 1}
    accelerator = new_accelerator(project=project)
    with pytest.raises(shardkeep.NotFoundError, match="no checkpoint_N"):
        accelerator.load_state()
    accelerator.save_state()
    with (
        mock.patch("shardkeep.Store.delete", side_effect=shardkeep.Error("not allowed")),
        pytest.warns(shardkeep.CheckpointWarning, match="were not deleted: not allowed"),
    ):
        assert accelerator.save_state() == f"{url}/checkpoint_1"


def test_a_failure_to_delete_does_not_end_the_job(ranks, server, run):
    ranks.run(1, save_without_the_right_to_delete, server.url(run))


def linear(*, bias=True, width=2, custom=()):
    accelerator = new_accelerator()
    accelerator.register_for_checkpointing(*custom)
    accelerator.prepare(model := nn.Linear(width, 2, bias=bias))
    return accelerator, model


def load_what_does_not_fit(url):
    accelerator, saved = linear()
    accelerator.save_state(f"{url}/biased")
    linear(bias=False)[0].save_state(f"{url}/unbiased")
    for name, options, message in [
        ("biased", {"bias": False}, "'model.bias' has no place"),
        ("unbiased", {}, "'model.bias' is missing"),
        ("biased", {"width": 3}, "'model.weight'"),
        ("biased", {"custom": [Progress()]}, "counts 0 registered objects, but .* has 1"),
        ("foreign", {}, "not made by save_state"),
    ]:
        with pytest.raises(shardkeep.StateMismatchError, match=message):
            linear(**options)[0].load_state(f"{url}/{name}")

    accelerator, model = linear(bias=False)
    accelerator.load_state(f"{url}/biased", strict=False, map_location="cpu")
    assert_same(model.weight, saved.weight)
    accelerator, model = linear()
    accelerator.load_state(f"{url}/unbiased", strict=False)
    accelerator.prepare(torch.optim.AdamW(model.parameters()))
    with pytest.raises(shardkeep.StateMismatchError, match="optimizer"):
        accelerator.load_state(f"{url}/biased", strict=False)
    with pytest.raises(shardkeep.NotFoundError):
        accelerator.load_state(f"{url}/absent")
    accelerator.register_load_state_pre_hook(lambda *_: None)
    with pytest.raises(shardkeep.StateMismatchError, match="outside the hooks' folder"):
        accelerator.load_state(f"{url}/stray")


def test_a_checkpoint_that_does_not_fit_is_refused(ranks, server, store, run):
    store.save(f"{run}/foreign", {"model": nn.Linear(2, 2)})
    store.save(f"{run}/stray", {"accelerator": {"custom": 0}}, files={"../stray": b""})
    ranks.run(1, load_what_does_not_fit, server.url(run))


def save_what_only_the_main_process_updates(url):
    """As a moving average of the weights often is."""

    def registered():
        average, own, module = Progress(), Progress(), nn.Linear(200, 200)
        average.losses, own.losses = [torch.zeros(200, 200)], shardkeep.PerRank()
        return average, own, module

    average, own, module = saved = registered()
    own.losses.value = dist.get_rank()
    average.losses[0] += 1 + dist.get_rank()
    nn.init.constant_(module.weight, 1 + dist.get_rank())
    linear(custom=saved)[0].save_state(url)
    average, own, module = loaded = registered()
    linear(custom=loaded)[0].load_state(url)
    return average.losses[0].mean().item(), module.weight.mean().item(), own.losses.value


def test_a_registered_object_is_the_main_processes_unless_per_rank(ranks, server, name):
    outcomes = ranks.run(2, save_what_only_the_main_process_updates, server.url(name))
    assert outcomes == [(1, 1, 0), (1, 1, 1)]


def with_a_sharded_average(url, saves):
    def sharded(value):
        module = nn.Linear(4, 6, bias=False)
        nn.init.constant_(module.weight, value)
        return fully_shard(module, mesh=mesh_of("dp"))

    module, holder = sharded(saves), Progress()
    holder.losses = [sharded(2 * saves).weight.detach()]
    accelerator, _ = linear(custom=[module, holder])
    (accelerator.save_state if saves else accelerator.load_state)(url)
    return [it.full_tensor().mean().item() for it in (module.weight, *holder.losses)]


def test_registered_shards_come_from_every_process(ranks, server, name):
    ranks.run(2, with_a_sharded_average, server.url(name), True)
    assert ranks.run(3, with_a_sharded_average, server.url(name), False) == [[1, 2]] * 3


def load_a_pickle(url):
    progress = Progress()
    accelerator, _ = linear(custom=[progress])
    progress.losses = Path("a")
    with pytest.warns(shardkeep.CheckpointWarning, match="pickled"):
        accelerator.save_state(url)
    progress.losses = None
    with pytest.raises(shardkeep.UnsafeValueError, match=r"custom\.losses"):
        accelerator.load_state(url)
    accelerator.load_state(url, load_kwargs={"weights_only": False})
    assert progress.losses == Path("a")


def test_pickled_objects_load_only_when_allowed(ranks, server, name):
    ranks.run(1, load_a_pickle, server.url(name))


def attach_to_what_cannot_work(url, folder):
    from accelerate import DistributedType

    from shardkeep.accelerate import attach

    accelerator = new_accelerator(attached=False)
    for kind in "DEEPSPEED", "MEGATRON_LM", "XLA":
        with (
            mock.patch.dict(vars(accelerator.state), distributed_type=DistributedType(kind)),
            pytest.raises(shardkeep.InvalidArgumentError, match=kind),
        ):
            attach(accelerator)
    with (
        mock.patch("accelerate.__version__", "2.0.0"),
        pytest.raises(shardkeep.Error, match=r"2\.0"),
    ):
        attach(accelerator)
    del accelerator._custom_objects
    with pytest.raises(shardkeep.Error, match=r"lacks Accelerator\._custom_objects"):
        attach(accelerator)

    project = {"project_dir": str(folder), "automatic_checkpoint_naming": True}
    with pytest.raises(shardkeep.InvalidArgumentError, match="make project_dir the URL"):
        new_accelerator(project=project).save_state(url)


def test_set_ups_that_cannot_work_are_refused_by_name(ranks, server, name, tmp_path):
    ranks.run(1, attach_to_what_cannot_work, server.url(name), tmp_path)
    assert list(tmp_path.iterdir()) == []


def run_the_example(url, steps):
    new_accelerator()  # Tells Accelerate of the pool's process group.
    with mock.patch("sys.argv", ["", url, str(steps)]):
        runpy.run_path(Path(__file__).parents[3] / "examples/accelerate_train.py")


def test_the_example_resumes_and_its_model_is_exported(ranks, server, store, cli, run, tmp_path):
    for part, steps in ("unbroken", 15), ("broken", 10), ("broken", 15):
        ranks.run(2, run_the_example, server.url(f"{run}/{part}"), steps)
    assert [info.step for info in store.list(f"{run}/broken")] == [10, 15]
    options = "--format", "hf", "--keys", "model", "--strip-prefix", "model."
    cli("export", f"{run}/broken/latest", tmp_path / "out", *options)
    exported = load_file(*tmp_path.glob("out/*.safetensors"))
    assert_same(whole(exported), whole(store.read(f"{run}/unbroken/latest")["model"]))


def write_one_name_from_two_ranks(url):
    def write(models, weights, folder):
        Path(folder, "note").write_text("x" * (1 + dist.get_rank()))

    def read(models, folder):
        notes.append(Path(folder, "note").read_text())

    notes, accelerator = [], new_accelerator()
    accelerator.register_save_state_pre_hook(write)
    accelerator.register_load_state_pre_hook(read)
    with pytest.warns(shardkeep.CheckpointWarning, match="different values for 'note'"):
        accelerator.save_state(url)
    accelerator.load_state(url)
    return notes


def test_each_rank_gets_back_its_own_file_of_a_shared_name(ranks, server, name):
    assert ranks.run(2, write_one_name_from_two_ranks, server.url(name)) == [["x"], ["xx"]]
