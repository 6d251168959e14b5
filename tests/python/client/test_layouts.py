"""Each layout, saved and then loaded under another, against DCP's own file-system backend."""

import pytest
import torch.distributed.checkpoint as dcp

import shardkeep
from compare import assert_same
from layouts import LAYOUTS, local_contents

# Each is saved and loaded by the next, so each is also loaded into.
RING = [
    ("ddp", 2),
    ("fsdp2+tp", 4),
    ("fsdp1", 3),
    ("hsdp", 4),
    ("tp", 3),
    ("pipeline", 2),
    ("flat", 3),
    ("fsdp2", 4),
    ("protocol", 3),
]


def save_every_way(layout, address, run, folder):
    job = LAYOUTS[layout](seed=0)
    dcp.save(job.for_dcp(), checkpoint_id=folder)
    dcp.save(job.for_dcp(), storage_writer=shardkeep.Writer(f"shardkeep://{address}/{run}/writer"))
    shardkeep.connect(address).save(f"{run}/native", job.native)


def load_every_way(layout, address, run, folder):
    def through_dcp(reader, planner=None):
        state = LAYOUTS[layout](seed=1).for_dcp()
        dcp.load(state, storage_reader=reader, planner=planner)
        return local_contents(state)

    # Otherwise DCP's planner takes a rank with no chunk for a sign of PyTorch 2.3's format.
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=layout != "fsdp1")
    expected = through_dcp(dcp.FileSystemReader(folder), planner)
    with pytest.raises(AssertionError):
        assert_same(local_contents(LAYOUTS[layout](seed=1).for_dcp()), expected)
    for saver in "native", "writer":
        reader = shardkeep.Reader(f"shardkeep://{address}/{run}/{saver}")
        assert_same(through_dcp(reader), expected, f"{saver} to reader")
        fresh = LAYOUTS[layout](seed=1, steps=0)
        shardkeep.connect(address).load(f"{run}/{saver}", fresh.native)
        assert_same(local_contents(fresh.for_dcp()), expected, f"{saver} to native")


@pytest.mark.parametrize(
    ("saver", "loader"),
    list(zip(RING, RING[1:] + RING[:1], strict=True)),
    ids=lambda side: f"{side[0]} on {side[1]}",
)
def test_a_layout_loads_under_another_as_with_dcp(ranks, server, run, tmp_path, saver, loader):
    ranks.run(saver[1], save_every_way, saver[0], server.address, run, tmp_path)
    ranks.run(loader[1], load_every_way, loader[0], server.address, run, tmp_path)
