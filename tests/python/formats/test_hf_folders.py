"""Hugging Face model folders, and DCP's per-rank safetensors."""

import json
import resource
import subprocess

import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import shardkeep
from weight_files import (
    INDEX,
    assert_same_tensors,
    names_in,
    read_model,
    sharded,
    weights,
    write_model,
    zeros_like,
)

FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "mon modèle", weights())


def edit_index(folder, changes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= changes
    (folder / INDEX).write_text(json.dumps(index))


def test_folder_round_trips_with_its_files(cli, run, model, tmp_path):
    (model / "tokenizer.model").write_bytes(b"\0\xff\r\n")
    (model / "empty.txt").touch()
    cli("import", model, f"{run}/a")
    out = tmp_path / "out"
    cli("export", f"{run}/a", out, "--format", "hf", "--max-shard-size", "2KB")

    assert names_in(out) == names_in(model)
    for name in ("config.json", "tokenizer.model", "empty.txt"):
        assert (out / name).read_bytes() == (model / name).read_bytes()
    assert_same_tensors(read_model(out), weights())
    assert json.loads((out / INDEX).read_text())["metadata"] == {"total_size": 4 * 840}
    with safetensors.safe_open(out / SECOND, "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("colon", [": ", ":", " :\r\n\t"])
def test_configuration_follows_the_new_dtype(store, run, tmp_path, colon):
    def config(dtype):
        fields = {"dtype": dtype, "text": {"torch_dtype": dtype}, "router_dtype": "float32"}
        return json.dumps(fields, indent=2, separators=(",", colon)).encode()

    store.save(f"{run}/a", weights(), files={"config.json": config("float32")})
    store.export(f"{run}/a", tmp_path, "hf", dtype="bf16")
    assert (tmp_path / "config.json").read_bytes() == config("bfloat16")


def test_one_shard_alone_imports_with_a_note(cli, run, model):
    assert "is one shard; import its folder" in cli("import", model / FIRST, f"{run}/a")


def test_given_index_decides_the_files(cli, store, run, model, tmp_path):
    store.save(f"{run}/a", weights())
    cli("export", f"{run}/a", tmp_path / "out", "--format", "hf", "--index", model / INDEX)
    given, written = (json.loads((f / INDEX).read_text()) for f in (model, tmp_path / "out"))
    assert written["weight_map"] == given["weight_map"]
    assert_same_tensors(read_model(tmp_path / "out"), weights())


def test_hub_cache_links_are_followed(cli, store, run, model, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(names_in(model)):
        (model / name).rename(tmp_path / "blobs" / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    cli("import", snapshot, f"{run}/a")
    assert_same_tensors(store.read(f"{run}/a"), weights())
    assert list(store.read_files(f"{run}/a")) == ["config.json"]


def test_folder_with_one_file_needs_no_index(store, run, tmp_path):
    save_file(weights(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert store.import_(tmp_path, f"{run}/a").format == "hf"
    assert_same_tensors(store.read(f"{run}/a"), weights())
    assert store.read_files(f"{run}/a") == {"config.json": b"{}"}


def test_index_that_outlived_its_shards_gives_way_to_the_one_file(cli, store, run, model):
    for name in FIRST, SECOND:
        (model / name).unlink()
    save_file(weights(), model / "model.safetensors")
    assert f"ignored other weights: '{INDEX}'" in cli("import", model, f"{run}/a")
    assert_same_tensors(store.read(f"{run}/a"), weights())
    assert "config.json" in store.read_files(f"{run}/a")


@pytest.mark.parametrize(
    ("stem", "takes_file"), [("model", True), ("diffusion_pytorch_model", False)]
)
def test_of_a_file_and_an_index_the_one_that_the_library_loads_is_taken(
    cli, store, run, model, stem, takes_file
):
    (model / INDEX).rename(model / f"{stem}.safetensors.index.json")
    save_file(zeros_like(weights()), model / f"{stem}.safetensors")
    ignored = f"{stem}.safetensors.index.json" if takes_file else f"{stem}.safetensors"
    assert repr(ignored) in cli("import", model, f"{run}/a")
    assert_same_tensors(store.read(f"{run}/a"), zeros_like(weights()) if takes_file else weights())


def test_index_saved_on_windows_reads_the_same(cli, store, run, model):
    (model / INDEX).write_text((model / INDEX).read_text(), "utf-8-sig", newline="\r\n")
    cli("import", model, f"{run}/a")
    assert_same_tensors(store.read(f"{run}/a"), weights())


def test_stale_shard_is_ignored_with_a_note(cli, store, run, model):
    save_file(zeros_like(weights()), model / "model-00001-of-00001.safetensors")
    assert "does not list: 'model-00001-of-00001.safetensors'" in cli("import", model, f"{run}/a")
    assert_same_tensors(store.read(f"{run}/a"), weights())
    assert list(store.read_files(f"{run}/a")) == ["config.json"]


DAMAGE = {
    f"{INDEX}: names '{SECOND}', which is missing": lambda f: (f / SECOND).unlink(),
    f"no {INDEX} says what belongs": lambda f: (f / INDEX).unlink(),
    f"{INDEX}: not valid UTF-8 JSON": lambda f: (f / INDEX).write_text("{}", "utf-16"),
    f"{INDEX}: not an index": lambda f: (f / INDEX).write_text("{}"),
    f"{SECOND}: a Git LFS pointer": lambda f: (f / SECOND).write_text(
        "version https://git-lfs.github.com/spec/v1\r\n"
    ),
    f"{SECOND}: duplicate key": lambda f: save_file(weights(), f / SECOND),
    f"places 'w' in '{FIRST}', which does not hold it": lambda f: edit_index(f, {"w": FIRST}),
    "'../w.safetensors' is not a plain path": lambda f: edit_index(f, {"w": "../w.safetensors"}),
    "w.safetensors' is not a plain path": lambda f: edit_index(f, {"w": f"{f}/w.safetensors"}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_bad_folder_is_refused_by_name_and_cause(cli, store, run, model, cause):
    DAMAGE[cause](model)
    assert cause in cli.error("import", model, f"{run}/a")
    assert store.list(run) == []


def test_attached_file_cannot_leave_the_folder(cli, store, run, tmp_path):
    store.save(f"{run}/a", weights(), files={"../outside": b"x"})
    assert "not a plain path" in cli.error("export", f"{run}/a", tmp_path / "out", "--format", "hf")
    assert names_in(tmp_path) == []


def test_force_replaces_an_export_and_spares_other_files(cli, store, run, model):
    store.save(f"{run}/a", {"new": torch.ones(2)})
    cli.error("export", f"{run}/a", model, "--format", "hf", code=4)
    assert_same_tensors(read_model(model), weights())
    cli("export", f"{run}/a", model, "--format", "hf", "--force")
    assert names_in(model) == ["config.json", "model-00001-of-00001.safetensors", INDEX]


def test_force_removes_the_shards_that_the_earlier_index_names(cli, store, run, model):
    (model / FIRST).rename(model / "part [1].safetensors")
    (model / "part 1.safetensors").touch()
    (model / INDEX).write_text((model / INDEX).read_text().replace(FIRST, "part [1].safetensors"))
    store.save(f"{run}/a", weights())
    cli("export", f"{run}/a", model, "--format", "hf", "--force")
    assert [name for name in names_in(model) if name.startswith("part")] == ["part 1.safetensors"]


def test_failed_write_leaves_the_earlier_export(cli, store, run, model):
    store.save(f"{run}/a", {"big": torch.ones(100_000)})
    before = names_in(model)
    with cli.start(
        *("export", f"{run}/a", model, "--format", "hf", "--force"),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    ) as process:
        assert "File too large" in process.stderr.read()
    assert process.returncode == 8
    assert names_in(model) == before
    assert_same_tensors(read_model(model), weights())


def with_scalar():
    return weights() | {"scale": torch.tensor(2.5)}


def _save_rank_files(folder):
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save(sharded(with_scalar(), (2, 2)), storage_writer=writer)


def _save_tiles(address, name):
    shardkeep.connect(address).save(name, sharded(with_scalar(), (2, 2)))


def _load_own_slices(address, name):
    state = sharded(zeros_like(weights()))
    report = shardkeep.connect(address).load(name, state)
    assert_same_tensors(state, sharded(weights()))
    return report.bytes


def _load_rank_files(folder):
    state = sharded(zeros_like(weights()))
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert_same_tensors(state, sharded(weights()))


def test_ranks_load_only_their_slices_of_an_import(cli, server, ranks, run, model):
    cli("import", model, f"{run}/a")
    received = ranks.run(3, _load_own_slices, server.address, f"{run}/a")
    assert received == [4 * rows * 30 * 4 for rows in (3, 3, 1)]


def test_dcp_rank_files_import_unless_one_is_missing(cli, store, ranks, run, tmp_path):
    ranks.run(4, _save_rank_files, tmp_path)
    cli("import", tmp_path, f"{run}/whole")
    assert_same_tensors(store.read(f"{run}/whole"), with_scalar())

    (tmp_path / "shard-00002-model-00001-of-00001.safetensors").unlink()
    message = cli.error("import", tmp_path, f"{run}/holed")
    assert "'layers.0.w': the shards leave a gap at [0:4, 15:30]" in message
    assert store.latest(run).name == f"{run}/whole"


def test_tiles_export_consolidated_or_per_rank(cli, server, store, ranks, run, tmp_path):
    ranks.run(4, _save_tiles, server.address, f"{run}/a")
    cli("export", f"{run}/a", tmp_path / "whole", "--format", "hf", "--dtype", "bf16")
    expected = {key: tensor.bfloat16() for key, tensor in with_scalar().items()}
    assert_same_tensors(read_model(tmp_path / "whole"), expected)

    cli("export", f"{run}/a", tmp_path / "parts", "--format", "hf", "--sharded")
    parts = sorted((tmp_path / "parts").iterdir())
    assert len(parts) == 4
    ranks.run(3, _load_rank_files, tmp_path / "parts")
    cli("import", tmp_path / "parts", f"{run}/b")
    assert_same_tensors(store.read(f"{run}/b"), with_scalar())

    # DCP's own files would pass for a smaller tensor without the last row of ranks.
    parts[2].unlink()
    parts[3].unlink()
    assert "leave a gap" in cli.error("import", tmp_path / "parts", f"{run}/c")
