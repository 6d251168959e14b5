"""A store written in each released format opens whole."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import shardkeep
from compare import assert_same
from write_store_fixture import FILES, save, state_of, wide_state

ROOT = Path(__file__).parents[3]
NEWEST = int(
    re.search(r"kFormatVersion = (\d+)", (ROOT / "server/storage/record.h").read_text())[1]
)


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
@pytest.mark.parametrize("with_catalog", [True, False])
@pytest.mark.parametrize("version", range(1, NEWEST + 1))
def test_a_released_store_opens_whole(start_server, tmp_path, version, with_catalog):
    (data := tmp_path / "server/data").mkdir(parents=True)
    subprocess.run(
        ["tar", "-xf", ROOT / f"tests/stores/format-{version}.tar.gz"], cwd=data, check=True
    )
    if not with_catalog:
        shutil.rmtree(data / "catalog")
    store = shardkeep.connect(start_server("--lease-seconds", "0.01").address)
    assert store.status().damaged_pieces == 0
    store.gc()
    if version >= 2:
        assert_same(store.read("wide/step-2"), wide_state(2))
        store.delete("wide/step-2")

    checkpoints = [it for run in store.runs() for it in store.list(run)]
    assert [(it.name, it.step, it.pinned) for it in checkpoints] == [
        ("team/best/copy-2", 2, False),
        ("team/best/copy-8", 8, False),
        ("team/run/step-2", 2, True),
        ("team/run/step-4", 4, False),
        ("team/run/step-8", 8, True),
        ("team/run/step-7", 7, False),
    ]
    retention = store.retention("team/run")
    assert (retention.keep_last, retention.keep_every_steps) == (2, 4)
    for it in checkpoints:
        assert (it.world_size, it.labels) == (2, {"loss": str(it.step)})
        assert_same(store.read(it.name), state_of(it.step) | {"loader": {0: [0], 1: [1, 1]}})
        assert store.read_files(it.name) == FILES
        own = {"seed": None}
        store.load(it.name, own, rank=1, world_size=2, job_id="job")
        assert own == {"seed": 101}

    store.copy("team/run/step-7", "team/run/newest")
    store.delete("team/run/step-7")
    save(store, 7)
    assert store.info("team/run/step-7").stored_bytes < 100
    assert store.verify().damage == []
