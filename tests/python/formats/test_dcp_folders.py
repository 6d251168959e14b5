"""Folders of DCP's FileSystemWriter, judged by stock DCP."""

import argparse
import os
import pickle
import sys
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from compare import assert_same
from weight_files import (
    assert_same_tensors,
    contents,
    names_in,
    random_bits,
    sharded,
    weights,
    zeros_like,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def extras():
    return {"step": 7, "groups": [{"lr": 0.1}], "scale": torch.tensor(2.5), "none": torch.ones(0)}


def assert_whole(state):
    assert_same_tensors(state.pop("model"), weights())
    assert_same_tensors(state, extras())


def _save(folder, mesh_shape, options):
    dcp.save({"model": sharded(weights(), mesh_shape)} | extras(), checkpoint_id=folder, **options)


def _load(folder):
    state = {"model": sharded(zeros_like(weights()))} | extras()
    state |= {"step": 0, "groups": [{"lr": 0}], "scale": torch.tensor(0.0)}
    dcp.load(state, checkpoint_id=folder)
    assert_same_tensors(state.pop("model"), sharded(weights()))
    assert_same_tensors(state, extras())


@pytest.fixture
def folder(tmp_path):
    dcp.save({"model": weights()} | extras(), checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp"


def test_command_imports_tiles_and_stock_dcp_reshards_the_export(cli, store, ranks, run, tmp_path):
    ranks.run(4, _save, tmp_path / "in", (2, 2), {})
    assert cli.json("import", tmp_path / "in", f"{run}/a")["format"] == "dcp"
    assert_whole(store.read(f"{run}/a"))
    cli("export", f"{run}/a", tmp_path / "out", "--format", "dcp")
    assert contents(tmp_path / "out") == contents(tmp_path / "in")

    store.save(f"{run}/b", store.read(f"{run}/a"))
    cli("export", f"{run}/b", tmp_path / "out", "--format", "dcp", "--force")
    assert names_in(tmp_path / "out") == [".metadata", "__0_0.distcp"]
    ranks.run(3, _load, tmp_path / "out")


def test_one_rank(store, run, folder):
    store.import_(folder, f"{run}/a")
    assert_whole(store.read(f"{run}/a"))


def test_numbered_keys_that_dcp_made_text_get_a_note(store, run, tmp_path):
    dcp.save({"scheduler": {"milestones": {3: 1}}}, checkpoint_id=tmp_path)
    with pytest.warns(
        shardkeep.CheckpointWarning, match="keys in 'scheduler.milestones' stay text"
    ):
        store.import_(tmp_path, f"{run}/a")


def test_ranks_that_saved_without_collectives_are_merged(store, ranks, run, tmp_path):
    ranks.run(3, _save, tmp_path, (3,), {"use_collectives": False})
    with pytest.warns(shardkeep.CheckpointWarning, match="3 ranks saved separately"):
        store.import_(tmp_path, f"{run}/a")
    assert_whole(store.read(f"{run}/a"))

    (tmp_path / "__2.metadata").unlink()
    with pytest.raises(shardkeep.InvalidArgumentError, match="rank 2 never finished"):
        store.import_(tmp_path, f"{run}/b")
    (tmp_path / "__2_0.distcp").unlink()
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"layers\.0\.w") as refusal:
        store.import_(tmp_path, f"{run}/b")
    assert refusal.value.reason == "bad_tiling"


def test_export_holds_large_tied_and_nested_tensors(store, run, tmp_path):
    def state(large, small):
        return {"a": large, "b": large, "rng": (small, 1), "list": [small + 1]}

    large = random_bits(torch.int16, (4099, 4101))
    store.save(f"{run}/a", state(large, torch.ones(2)))
    assert store.export(f"{run}/a", tmp_path, "dcp").bytes < 1.1 * large.nbytes
    loaded = state(torch.zeros_like(large), torch.zeros(2)) | {"b": torch.zeros_like(large)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_same(loaded, state(large, torch.ones(2)))


MEGATRON = "megatron.core.dist_checkpointing.strategies.torch"


@pytest.fixture
def megatron_folder(tmp_path, monkeypatch):
    """As Megatron-Core writes one. Its classes exist only while they are being pickled."""
    with monkeypatch.context() as patch:
        names = MEGATRON.split(".")
        for depth in range(len(names)):
            name = ".".join(names[: depth + 1])
            patch.setitem(sys.modules, name, module := types.ModuleType(name))
        module.MCoreMetadata = type("MCoreMetadata", (dcp.Metadata,), {"__module__": MEGATRON})
        module.Mode = type("Mode", (), {"__module__": MEGATRON})

        folder = tmp_path / "iter_0000007"
        state = {"decoder.layers.w": weights()["layers.1.w"], "rerun/shard_0_1": [module.Mode()]}
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save(state, checkpoint_id=folder, planner=planner)
        metadata = dcp.FileSystemReader(folder).read_metadata()
        metadata.__class__ = module.MCoreMetadata
        metadata.mcore_data = {"decoder.layers.w": {"nd_reformulated_orig_global_shape": (7, 30)}}
        metadata.all_local_plans = [
            dcp.FileSystemWriter(folder).prepare_global_plan([planner.plan])[0]
        ]
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    monkeypatch.setitem(sys.modules, "megatron", None)  # As if it were not installed.
    torch.save({"args": argparse.Namespace(lr=0.1), "iteration": 7}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    return folder


def test_megatron_folder_comes_back_whole_without_megatron(cli, store, run, megatron_folder):
    with pytest.warns(shardkeep.CheckpointWarning, match="pickled.*'rerun/shard_0_1'"):
        store.import_(megatron_folder, f"{run}/a", allow_pickle=True)
    assert_same(
        store.read(f"{run}/a", keys="decoder"), {"decoder.layers.w": weights()["layers.1.w"]}
    )
    out = megatron_folder.with_name("out")
    cli("export", f"{run}/a", out, "--format", "dcp")
    assert contents(out) == contents(megatron_folder)


def test_megatron_metadata_needs_no_allow_pickle(store, run, megatron_folder):
    with pytest.raises(shardkeep.UnsafeValueError, match=r"distcp.*Mode"):  # And not .metadata.
        store.import_(megatron_folder, f"{run}/a")


def test_converted_export_streams_the_files_and_corrects_the_configuration(store, run, folder):
    (folder / "extra").mkdir()
    (folder / "extra/large").write_bytes(large := os.urandom(40 << 20))
    (folder / "config.json").write_text('{"dtype": "float32"}')
    store.import_(folder, f"{run}/a")
    store.export(f"{run}/a", out := folder.with_name("out"), "dcp", dtype="bf16")
    assert (out / "extra/large").read_bytes() == large
    assert (out / "config.json").read_text() == '{"dtype": "bfloat16"}'
    described = dcp.FileSystemReader(out).read_metadata().state_dict_metadata
    assert described["model.layers.0.w"].properties.dtype == torch.bfloat16


def edit_places(folder, **fields):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        vars(place).update(fields)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def flip_a_bit(path):
    path.write_bytes(path.read_bytes().replace(b"\0\0\x7a\x44", b"\0\0\x7a\x45"))


DAMAGE = {
    "has no .metadata": lambda f: (f / ".metadata").unlink(),
    ".metadata: cannot be read": lambda f: os.truncate(f / ".metadata", 100),
    "__0_0.distcp: cannot open": lambda f: (f / "__0_0.distcp").unlink(),
    "__0_0.distcp: .*truncated": lambda f: os.truncate(f / "__0_0.distcp", 3000),
    "'model.layers.1.w'.*fails its checksum": lambda f: flip_a_bit(f / "__0_0.distcp"),
    "not a plain path": lambda f: edit_places(f, relative_path="../dcp/__0_0.distcp"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_folder_is_refused(store, run, folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(shardkeep.Error, match=cause):
        store.import_(folder, f"{run}/a")
    assert store.list(run) == []


def test_code_in_the_metadata_runs_only_if_allowed(store, run, folder):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / ".ran"),)

    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = MakesFolder()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(shardkeep.UnsafeValueError, match=r"\.metadata: .*mkdir"):
        store.import_(folder, f"{run}/a")
    assert not (folder / ".ran").exists()
    store.import_(folder, f"{run}/a", allow_pickle=True)
    assert (folder / ".ran").exists()
