"""`shardkeep import` with many paths."""

import pytest
import torch

from weight_files import write_files


def state(step):
    return {"w": torch.tensor([float(step)])}


@pytest.fixture
def paths(tmp_path):
    """In a shell's order, which is not that of the steps."""
    files = {"step-80.safetensors": state(80), "step-900.safetensors": state(900)}
    write_files(tmp_path, files | {"checkpoint-1000/model.safetensors": state(1000)})
    return sorted(tmp_path.iterdir())


def test_paths_are_committed_in_step_order(cli, store, run, paths):
    report = cli.json("import", *paths, run, "--add-prefix", "model.", "--label", "from=old")
    names = [f"{run}/{name}" for name in ("step-80", "step-900", "checkpoint-1000")]
    assert [it["checkpoint"]["name"] for it in report["imports"]] == names
    assert [(it.name, it.labels) for it in store.list(run)] == [(n, {"from": "old"}) for n in names]
    for info in store.list(run):
        assert store.read(info.name)["model"]["w"].item() == info.step


def test_slash_makes_a_run_of_the_destination_of_one_path(cli, store, run, paths):
    cli("import", paths[0], f"{run}/inner/")
    assert store.latest(f"{run}/inner").name == f"{run}/inner/checkpoint-1000"
    _, warning = cli.run("import", paths[1], f"{run}/inner/")
    assert "will go back from step 1000 to step 80" in warning


def test_mistakes_are_found_before_anything_is_imported(cli, store, run, paths, tmp_path):
    assert "CHECKPOINT is required" in cli.error("import", paths[0])
    assert "--step is for one" in cli.error("import", *paths, run, "--step", 3)
    assert "does not end in a step" in cli.error("import", *paths, tmp_path / "final", run)
    assert "cannot open" in cli.error("import", *paths, tmp_path / "step-2000", run, code=3)
    assert "is a path" in cli.error("import", *paths)
    assert store.list(run) == []

    cli("import", paths[0], f"{run}/")
    assert "already has" in cli.error("import", *paths, run, code=4)
    assert len(store.list(run)) == 1
    cli("import", *paths, run, "--overwrite")
    assert [it.step for it in store.list(run)] == [80, 900, 1000]


def test_damaged_path_stops_the_series(cli, store, run, paths):
    paths[2].write_bytes(paths[2].read_bytes()[:-1])
    output, error = cli.run("import", *paths, run, code=2)
    assert f"Imported {run}/step-80 " in output
    assert f"stopped at {run}/step-900, after 1 of 3" in error and "truncated" in error
    assert [it.step for it in store.list(run)] == [80]
