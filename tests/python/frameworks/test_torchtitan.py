"""The checkpoint manager, with torchtitan's own optimizers, schedulers and data loader."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from compare import assert_same
from layouts import WIDTH, Model, fsdp2, local_contents, mesh_of


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.full([WIDTH], i + dist.get_rank() / 2).sin() for i in range(100))


class Job:
    """What torchtitan's Trainer does around its checkpoint manager. That one needs a GPU."""

    def __init__(self, seed, base_folder="", **options):
        # Only the ranks pay for these imports.
        from torchtitan.components.dataloader import ParallelAwareDataloader
        from torchtitan.components.lr_scheduler import build_lr_schedulers
        from torchtitan.components.optimizer import OptimizersContainer
        from torchtitan.config import Checkpoint, LRScheduler

        from shardkeep.torchtitan import CheckpointManager

        torch.manual_seed(seed)
        self.step, self.model = 0, fsdp2(Model(), mesh_of("dp"))
        self.optimizers = OptimizersContainer([self.model], torch.optim.AdamW, {"lr": 0.01})
        self.schedulers = build_lr_schedulers(self.optimizers, LRScheduler(warmup_steps=4), 10)
        self.loader = ParallelAwareDataloader(Samples(), dist.get_rank(), dist.get_world_size())
        self.manager = CheckpointManager(
            dataloader=self.loader,
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            states={"train_state": self},
            checkpoint_config=Checkpoint(enable=True, interval=1, **options),
            sd_adapter=None,
            base_folder=base_folder,
        )

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train(self, until, load_step=-1):
        self.manager.load(load_step)
        batches = iter(self.loader)
        while self.step < until:
            self.step += 1
            self.optimizers.zero_grad()
            self.model(next(batches)).square().sum().backward()
            self.manager.maybe_wait_for_staging()
            self.optimizers.step()
            self.schedulers.step()
            self.manager.save(self.step, last_step=self.step == until)
        self.manager.close()
        return local_contents(self.model.state_dict())


def train_with_breaks(url, async_mode):
    options = {"async_mode": async_mode, "last_save_model_only": False, "keep_latest_k": 0}
    unbroken = Job(0, folder=f"{url}/unbroken", **options).train(until=5)
    Job(0, folder=url, **options).train(until=3)
    assert_same(Job(1, folder=url, **options).train(until=5), unbroken)
    assert_same(Job(2, folder=url, **options).train(until=5, load_step=2), unbroken)


@pytest.mark.parametrize("async_mode", ["disabled", "async_with_pinned_mem"])
def test_a_resumed_job_ends_where_an_unbroken_one_does(ranks, server, store, run, async_mode):
    ranks.run(2, train_with_breaks, server.url(run), async_mode)
    assert [info.step for info in store.list(run)] == [1, 2, 3, 4, 5]


def train_and_export(url):
    Job(0, folder=url, keep_latest_k=2, export_dtype="bfloat16").train(until=5)


def start_from_earlier_weights(url, folder):
    source = Job(3, folder=f"{url}/source")
    weights = source.train(until=1)
    dcp.save(source.model.state_dict(), checkpoint_id=folder)
    for path in f"{url}/source/latest", str(folder):
        assert_same(Job(4, folder=url, initial_load_path=path).train(until=0), weights)


def test_old_steps_are_purged_and_the_last_is_exported(ranks, server, store, run):
    store.save(f"{run}/keep-me", {})
    ranks.run(2, train_and_export, server.url(run))
    names = [info.name.removeprefix(f"{run}/") for info in store.list(run)]
    assert names == ["keep-me", "step-3", "step-4", "step-5"]
    assert {t.dtype for t in store.read(f"{run}/latest").values()} == {torch.bfloat16}


def test_the_initial_load_takes_a_url_or_a_dcp_folder(ranks, server, run, tmp_path):
    ranks.run(2, start_from_earlier_weights, server.url(run), tmp_path)
