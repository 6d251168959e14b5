"""Real Lightning trainers that save to Shardkeep and resume from it."""

import os
import pickle
from pathlib import PurePosixPath

import fsspec
import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.ao.quantization import MinMaxObserver
from torch.distributed.fsdp import fully_shard

import shardkeep
from compare import assert_same
from shardkeep.lightning import CheckpointIO, FSDPStrategy, ModelParallelStrategy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


class Regression(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, _):
        return self.net(batch).square().mean()

    def validation_step(self, batch, _):
        self.log("loss", self.net(batch).square().mean(), batch_size=1)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def configure_optimizers(self):
        optimizer = self.optimizer()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


BATCHES = list(torch.arange(30.0).sin().view(2, 3, 5))


def trainer_for(url, epochs, keep=1, **options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(url, "{step}", save_top_k=keep)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(url, epochs, resume_from=None, keep=1):
    model = Regression(seed=1 if resume_from else 0)
    trainer = trainer_for(url, epochs, keep, plugins=[CheckpointIO()])
    trainer.fit(model, iter_again(BATCHES), ckpt_path=resume_from)
    return model


def iter_again(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def test_a_resumed_trainer_ends_where_an_unbroken_one_does(server, store, run):
    fit(server.url(run), epochs=2)
    assert [(info.name, info.step) for info in store.list(run)] == [(f"{run}/step=4.ckpt", 4)]
    resumed = fit(server.url(run), epochs=3, resume_from=server.url(f"{run}/latest"))
    assert_same(resumed.state_dict(), fit(server.url(f"{run}/unbroken"), epochs=3).state_dict())


def test_lightning_sees_the_names_that_are_taken(server, store, run):
    for _ in range(2):
        fit(server.url(run), epochs=1)
    assert [info.name for info in store.list(run)] == [
        f"{run}/step=2.ckpt",
        f"{run}/step=2-v1.ckpt",
    ]


def test_a_job_moves_over_from_a_file(server, store, run, tmp_path):
    fit(tmp_path, epochs=1)
    resumed = fit(server.url(run), epochs=2, resume_from=tmp_path / "step=2.ckpt")
    assert_same(store.read(f"{run}/latest")["state_dict"], resumed.state_dict())


@pytest.mark.parametrize("why", ["in another run", "resumed from by name", "pinned", None])
def test_an_old_checkpoint_is_rotated_out_unless_it_is(server, store, run, why):
    fit(server.url(run), epochs=1)
    old = f"{run}/step=2.ckpt"
    if why == "pinned":
        store.pin(old)
    source = server.url(old if why == "resumed from by name" else f"{run}/latest")
    fit(server.url(f"{run}/tuned" if why == "in another run" else run), 2, resume_from=source)
    assert (old in [info.name for info in store.list(run)]) == bool(why)


def test_modules_load_as_the_version_that_they_saved(server, name):
    plug_in, fresh = CheckpointIO(), MinMaxObserver()
    saved = {"state_dict": MinMaxObserver(eps=0.25).state_dict()}
    plug_in.save_checkpoint(saved, server.url(name))
    fresh.load_state_dict(plug_in.load_checkpoint(server.url(name))["state_dict"])
    assert fresh.eps == 0.25


def load_latest_around_a_commit(address, run):
    store, plug_in = shardkeep.connect(address), CheckpointIO()
    for turn in range(2):
        if turn == dist.get_rank():
            step = plug_in.load_checkpoint(f"shardkeep://{address}/{run}/latest")["step"]
            store.save(f"{run}/{turn + 2}", {"step": turn + 2}, alone=True)
        dist.barrier()
    return step


def test_the_plug_in_gives_every_rank_the_same_latest(ranks, store, run):
    store.save(f"{run}/1", {"step": 1})
    assert ranks.run(2, load_latest_around_a_commit, store.address, run) == [1, 1]


def load_on_rank_zero_first(address, run):
    url = f"shardkeep://{address}/{run}/latest"
    if dist.get_rank() == 0:
        CheckpointIO(alone=True).load_checkpoint(url)
        shardkeep.connect(address).save(f"{run}/2", {"step": 2}, alone=True)
    dist.barrier()
    return CheckpointIO().load_checkpoint(url)["step"]


def test_a_load_by_one_rank_alone_leaves_the_ranks_in_step(ranks, store, run):
    store.save(f"{run}/1", {"step": 1})
    assert ranks.run(2, load_on_rank_zero_first, store.address, run) == [2, 2]


class StartedRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()

    def teardown(self):
        os.environ.pop("MASTER_PORT", None)


def sharded_trainer(kind, url, epochs, **options):
    size = dist.get_world_size()
    if kind == "fsdp2":
        strategy = ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1, **options)
    else:
        strategy = CpuFSDPStrategy(**options)
    return trainer_for(
        url,
        epochs,
        strategy=strategy,
        devices=size,
        plugins=[StartedRanks()],
        use_distributed_sampler=False,
    )


class CpuFSDPStrategy(FSDPStrategy):
    """Lightning gives FSDP1 a device's index, and the CPU has none. So this wraps the model."""

    def _setup_model(self, model):
        fsdp = torch.distributed.fsdp.FullyShardedDataParallel
        return fsdp(model, device_id=torch.device("cpu"), **self.kwargs)


def fit_sharded(kind, url, epochs, resume_from, model_class=Regression, options=None):
    model = model_class(seed=1 if resume_from else 0)
    trainer = sharded_trainer(kind, url, epochs, **options or {})
    trainer.fit(model, iter_again(BATCHES), ckpt_path=resume_from)


@pytest.mark.parametrize(("first", "second"), [("fsdp2", "fsdp1"), ("fsdp1", "fsdp2")])
def test_sharded_strategies_resume_on_another_world_size(ranks, server, store, run, first, second):
    url = server.url(run)
    ranks.run(3, fit_sharded, first, url, 2, None)
    assert [(info.step, info.world_size) for info in store.list(run)] == [(4, 3)]
    ranks.run(2, fit_sharded, second, url, 3, f"{url}/latest")
    resumed = store.read(f"{run}/latest")
    assert resumed["global_step"] == 6
    # Every rank had the same batches, so only rounding sets this apart from one process.
    unbroken = fit(server.url(f"{run}/unbroken"), epochs=3)
    torch.testing.assert_close(resumed["state_dict"], dict(unbroken.state_dict()))


class Compiled(Regression):
    def configure_model(self):
        self.net = torch.compile(self.net, backend="eager")


class Pickling(Regression):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["data"] = PurePosixPath("/data")


class Reversed(Regression):
    def optimizer(self):
        return torch.optim.AdamW(list(self.parameters())[::-1], lr=0.01)


class Stateless(Regression):
    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.parametrize(
    ("kind", "model_class", "options"),
    [
        ("fsdp1", Compiled, {}),
        ("fsdp2", Reversed, {"save_distributed_checkpoint": False}),
        ("fsdp2", Stateless, {"save_distributed_checkpoint": False}),
        ("fsdp2", Pickling, {"allow_pickle": True}),
    ],
)
def test_sharded_strategies_resume_with(ranks, server, store, run, kind, model_class, options):
    url = server.url(run)
    ranks.run(2, fit_sharded, kind, url, 1, None, model_class, options)
    ranks.run(2, fit_sharded, kind, url, 2, f"{url}/latest", model_class, options)
    resumed = store.read(f"{run}/latest", keys="state_dict")["state_dict"]
    ranks.run(2, fit_sharded, kind, f"{url}/unbroken", 2, None, model_class, options)
    unbroken = store.read(f"{run}/unbroken/latest", keys="state_dict")["state_dict"]
    assert_same(resumed, unbroken)


def test_fsdp1_refuses_to_save_what_it_could_not_resume(server, name):
    checkpoint = {"state_dict": {}, "optimizer_states": [{}]}
    with pytest.raises(shardkeep.InvalidArgumentError, match="state_dict_type='full'"):
        FSDPStrategy(state_dict_type="full").save_checkpoint(checkpoint, server.url(name))


def validate_sharded(url):
    def validate(model):
        trainer = sharded_trainer("fsdp2", url, 1)
        return trainer.validate(model, iter_again(BATCHES), f"{url}/latest", verbose=False)

    smaller = Regression()
    del smaller.net[1]
    with pytest.raises(shardkeep.StateMismatchError, match=r"state_dict\.net\.1\.weight"):
        validate(smaller)
    return validate(Regression(seed=1))[0]["loss"]


def test_a_sharded_strategy_loads_just_the_model_strictly(ranks, server, run):
    model = fit(server.url(run), epochs=1)
    expected = model.net(torch.stack(BATCHES)).square().mean().item()
    assert ranks.run(2, validate_sharded, server.url(run)) == pytest.approx([expected] * 2)


def test_a_trainer_without_the_plug_in_fails_at_its_first_checkpoint(server, store, run):
    with pytest.raises(shardkeep.InvalidArgumentError, match="CheckpointIO"):
        trainer_for(server.url(run), epochs=1).fit(Regression(), iter_again(BATCHES))
    assert store.list(run) == []


def test_a_url_that_lightning_has_made_a_local_path_is_refused(server, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(shardkeep.InvalidArgumentError, match="as a string"):
        fit(PurePosixPath(server.url(run)), epochs=1)
    assert not list(tmp_path.rglob("*.ckpt"))


def test_no_way_of_writing_through_fsspec_passes_in_silence(server, store, name):
    store.save(name, {"step": 1})
    files, url = fsspec.filesystem("shardkeep"), server.url(f"{name}-2")
    for write in [
        *(lambda mode=mode: files.open(url, mode) for mode in ("wb", "w", "ab", "xb", "r+b")),
        lambda: files.pipe(url, b"data"),
        lambda: files.put(__file__, url),
        lambda: files.touch(url),
        lambda: files.copy(server.url(name), url),
        lambda: files.mv(server.url(name), url),
        lambda: files.rm(server.url(name)),
    ]:
        with pytest.raises(shardkeep.InvalidArgumentError, match="as a file"):
            write()


def test_load_from_checkpoint_takes_a_url(server, run):
    trained = fit(server.url(run), epochs=1)
    loaded = Regression.load_from_checkpoint(server.url(f"{run}/latest"))
    assert_same(loaded.state_dict(), trained.state_dict())
    with fsspec.open(server.url(f"{run}/latest")) as file:
        checkpoint = torch.load(file)
    assert checkpoint["state_dict"]._metadata == trained.state_dict()._metadata
    with pytest.raises(FileNotFoundError):
        Regression.load_from_checkpoint(server.url(f"{run}/absent"))


def test_a_pickled_object_in_a_url_loads_only_if_the_reader_allows_it(server, store, name):
    with pytest.warns(shardkeep.CheckpointWarning, match="pickled"):
        store.save(name, {"folder": PurePosixPath("/data")})
    with fsspec.open(server.url(name)) as file:
        with pytest.raises(pickle.UnpicklingError):
            torch.load(file, weights_only=True)
        file.seek(0)
        assert torch.load(file, weights_only=False) == {"folder": PurePosixPath("/data")}
