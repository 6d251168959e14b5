"""The rule for folders: every file comes back, except second copies, which are named."""

import json
import os

import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file, save_model

import shardkeep
from command_line import CommandLine
from compare import assert_same
from weight_files import (
    INDEX,
    assert_same_tensors,
    contents,
    names_in,
    read_model,
    weights,
    write_files,
    write_model,
)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("format", ["hf", "files"])
def test_every_file_comes_back_byte_for_byte(store, run, source, out, format):
    write_model(source, weights() | {"empty": torch.ones(0, 2)})
    others = {
        ".gitattributes": "* text\n",
        "optimizer.pt": {"state": weights()},
        "model_1.safetensors": weights(),
        "model.ema.safetensors": weights(),
        "deep/er/model.safetensors": weights(),
        "deep/large.bin": os.urandom(70 << 20),
        "deep/nothing": "",
        "convert.py": "#!/usr/bin/env python\n",
    }
    write_files(source, others)
    (source / "convert.py").chmod(0o755)
    (source / "logs/none yet").mkdir(parents=True)

    store.import_(source, f"{run}/a")
    assert sorted(store.read(f"{run}/a")) == ["empty", *weights()]
    assert set(store.read_files(f"{run}/a")) == {"config.json", *others}
    report = store.export(f"{run}/a", out, format)
    assert contents(out) == contents(source)
    assert report.files[-1] == INDEX and set(report.files) == set(contents(source))
    assert (out / "logs/none yet").is_dir()
    assert os.access(out / "convert.py", os.X_OK) and not os.access(out / INDEX, os.X_OK)


def test_tensors_are_stored_once_and_survive_a_copy_to_another_project(store, run, source, out):
    table = torch.rand(1000, 1000)
    state = {"a": table, "tied": table, "rows": table[3:5], "turned": table[:9, :9].clone().t()}
    write_files(source, {"adapter_model.bin": state | {"note": "x"}})
    assert store.import_(source, f"{run}/a").checkpoint.logical_bytes < 1.01 * table.nbytes
    store.copy(f"{run}/a", f"{run}-other/a")
    store.export(f"{run}-other/a", out, "hf")
    assert contents(out) == contents(source)


def test_the_record_of_a_folder_is_no_part_of_the_state(cli, store, run, source):
    store.import_(write_model(source, weights()), f"{run}/a")
    store.save(f"{run}/b", store.read(f"{run}/a"), files=store.read_files(f"{run}/a"))
    assert store.diff(f"{run}/a", f"{run}/b") == []
    assert {it.key for it in store.inspect(f"{run}/a")} == {*weights(), "config.json"}


def test_second_copies_are_named_and_left_behind(cli, run, source, out):
    copies = [
        *(f"pytorch_model-{i:05}-of-00009.bin" for i in range(1, 10)),
        *("pytorch_model.bin.index.json", "pytorch_model.fp16.bin", "tf_model.h5"),
        *("consolidated.safetensors", "original/consolidated.00.pth"),
    ]
    kept = {"model.safetensors": weights(), "model.fp16.safetensors": weights(), "model.pt": "?"}
    write_files(source, kept | dict.fromkeys(copies, "the same again"))
    said = cli("import", source, f"{run}/a")
    assert [name for name in contents(source) if repr(name) not in said and name not in kept] == []
    cli("export", f"{run}/a", out, "--format", "hf")
    assert names_in(out) == sorted(kept)


def test_what_has_no_contents_to_store_is_named(run, source, out):
    write_files(source, {"model.safetensors": weights(), ".git/lfs/1": "", ".cache/hub": ""})
    os.mkfifo(source / "pipe")
    (source / "gone").symlink_to("nowhere")
    (source / "loop").symlink_to(".")
    cli = CommandLine(str(source / "store"))
    said = cli("import", source, f"{run}/a")
    assert all(repr(name) in said for name in (".git", ".cache", "pipe", "gone", "loop", "store"))
    cli("export", f"{run}/a", out, "--format", "hf")
    assert names_in(out) == ["model.safetensors"]


def test_lfs_pointer_is_refused_only_where_the_model_needs_the_file(cli, run, source):
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    write_files(source, {"model.safetensors": weights(), "onnx/model.onnx": pointer})
    assert "kept Git LFS pointers" in cli("import", source, f"{run}/a")
    write_files(source, {"tokenizer.model": pointer})
    assert "tokenizer.model: a Git LFS pointer" in cli.error("import", source, f"{run}/b")


def test_any_folder_is_stored_as_files(cli, store, run, source, out):
    deepspeed = {
        "latest": "global_step3",
        "global_step3/mp_rank_00_model_states.pt": {"module": weights()},
        "global_step3/zero_pp_rank_0_mp_rank_00_optim_states.pt": {"flat": torch.ones(9)},
        ".git/HEAD": "kept too",
    }
    write_files(source, deepspeed)
    assert "--format files" in cli.error("import", source, f"{run}/a")
    assert cli.json("import", source, f"{run}/a", "--format", "files")["format"] == "files"
    cli("export", f"{run}/a", out, "--format", "files")
    assert contents(out) == contents(source)

    assert "already holds" in cli.error("export", f"{run}/a", out, "--format", "files", code=4)
    (out / "latest").write_text("changed")
    store.export(f"{run}/a", out, "files", force=True)
    assert contents(out) == contents(source)


def test_files_are_not_interpreted(store, run, source, out):
    files = {
        "model.safetensors": "damaged",
        "pytorch_model.bin": "a second copy",
        "config.json": '{"dtype": "float16"}',
        ".safetensors-metadata.json": "[]",
    }
    store.import_(write_files(source, files), f"{run}/a", format="files")
    for format in "files", "hf":
        store.export(f"{run}/a", out / format, format)
        assert contents(out / format) == contents(source)
    store.import_(source / "model.safetensors", f"{run}/b", format="files")
    assert store.read_files(f"{run}/b") == {"model.safetensors": b"damaged"}


def test_options_that_files_cannot_honour_are_refused(cli, store, run, source, out):
    write_files(source, {"a": "b"})
    assert "no keys" in cli.error("import", source, f"{run}/a", "--format=files", "--add-prefix=m.")
    with pytest.raises(shardkeep.InvalidArgumentError, match="only 'files'"):
        store.import_(source, f"{run}/a", format="hf")
    store.save(f"{run}/a", weights())
    assert "changes nothing" in cli.error(
        "export", f"{run}/a", out, "--format=files", "--dtype=fp16"
    )
    assert "holds no files" in cli.error("export", f"{run}/a", out, "--format=files")
    store.save(f"{run}/b", {"w": torch.ones(1)}, files={"a": b"b"})
    assert cli.json("export", f"{run}/b", out, "--format=files")["left_out"] == {"w": "not a file"}


def test_folder_of_fsdp_checkpoints_is_stored_as_files(cli, run, source, out):
    for name in "pytorch_model_fsdp_0", "optimizer_0":
        dcp.save(weights(), checkpoint_id=source / name)
    write_files(source, {"scheduler.bin": {"step": 3}})
    assert "stored as files" in cli("import", source, f"{run}/a")
    cli("export", f"{run}/a", out, "--format", "hf")
    assert contents(out) == contents(source)


def test_conversion_keeps_each_key_in_its_file(store, run, source, out):
    store.import_(write_model(source, weights(), name="diffusion_pytorch_model"), f"{run}/a")
    store.export(f"{run}/a", out, "hf", dtype="fp16")
    assert names_in(out) == names_in(source)
    for path in source.glob("*.safetensors"):
        halved = {key: tensor.half() for key, tensor in load_file(path).items()}
        assert_same_tensors(load_file(out / path.name), halved)


def test_conversion_keeps_ties_as_save_model_wrote_them(cli, run, source, out):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    source.mkdir()
    save_model(model, source / "model.safetensors")
    cli("import", source, f"{run}/a")
    cli("export", f"{run}/a", out, "--format", "hf", "--dtype", "fp64")
    assert names_in(out) == ["model.safetensors"]
    safetensors.torch.load_model(model, out / "model.safetensors")  # Refuses a second copy.


def test_hf_turns_a_transformers_pickle_into_safetensors_unless_that_loses(store, run, source, out):
    write_files(source, {"pytorch_model.bin": weights(), "config.json": "{}"})
    store.import_(source, f"{run}/a")
    store.export(f"{run}/a", out, "hf")
    assert_same_tensors(read_model(out), weights())
    store.export(f"{run}/a", out, "files", force=True)  # Or a loader would prefer the safetensors.
    assert contents(out) == contents(source)

    write_files(source, {"pytorch_model.bin": weights() | {"_extra_state": "needed"}})
    store.import_(source, f"{run}/b")
    store.export(f"{run}/b", out, "hf", force=True)
    assert contents(out) == contents(source)


def test_part_of_a_pipeline_exports_by_itself(store, run, source, out):
    parts = {"unet/diffusion_pytorch_model.bin": weights(), "model_index.json": "{}"}
    write_files(source, parts | {"text/config.json": "{}"})
    save_file(weights(), source / "text/model.safetensors", {"licence": "MIT"})
    store.import_(source, f"{run}/a")
    state = store.read(f"{run}/a")
    assert list(state) == ["text", "unet"]
    assert_same_tensors(state["unet"], weights())

    store.export(f"{run}/a", out, "hf", keys="text", dtype="fp64")
    assert set(contents(out)) == {"model_index.json", "text/config.json", "text/model.safetensors"}
    with safetensors.safe_open(out / "text/model.safetensors", "pt") as file:
        assert (file.metadata()["licence"], file.keys()) == ("MIT", list(weights()))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"adapter_config.json": b"{}"}, "adapter_model.safetensors"),
        (
            {"config.json": b'{"_diffusers_version": "0.30"}'},
            "diffusion_pytorch_model.safetensors.index.json",
        ),
    ],
)
def test_trained_weights_are_named_for_the_library_of_their_files(store, run, out, files, expected):
    store.save(f"{run}/a", weights(), files=files)
    assert store.export(f"{run}/a", out, "hf").files[-1] == expected


def test_attached_weights_do_not_shadow_the_exported_ones(cli, store, run, out):
    store.save(f"{run}/a", weights(), files={"model.safetensors": b"from before the training"})
    left_out = cli.json("export", f"{run}/a", out, "--format", "hf")["left_out"]
    assert left_out == {"model.safetensors": "a second copy of weights"}
    assert not (out / "model.safetensors").exists()


@pytest.mark.parametrize("extension", ["safetensors", "pt"])
def test_prefix_gives_what_saving_under_that_name_would(cli, store, run, tmp_path, extension):
    model = torch.nn.Linear(2, 2)
    path = write_files(tmp_path, {f"w.{extension}": model.state_dict()}) / f"w.{extension}"
    cli("import", path, f"{run}/a", "--add-prefix", "job.model.")
    assert_same_tensors(store.read(f"{run}/a")["job"]["model"], model.state_dict())
    store.load(f"{run}/a", {"job": {"model": (fresh := torch.nn.Linear(2, 2))}})
    assert_same(fresh.state_dict(), model.state_dict())


def test_prefix_keeps_nesting_and_ties(store, run, tmp_path):
    tied = torch.ones(2)
    torch.save({"a": [tied, {"b": tied}], "c": 1}, tmp_path / "in.pt")
    store.import_(tmp_path / "in.pt", f"{run}/a", add_prefix='é."old_')
    state = store.read(f"{run}/a")
    assert_same(state, {"é": {'"old_a': [tied, {"b": tied}], '"old_c': 1}})
    assert [it.tied_to for it in store.inspect(f"{run}/a") if it.tied_to] == ['é."old_a.0']

    torch.save({3: tied}, tmp_path / "in.pt")
    store.import_(tmp_path / "in.pt", f"{run}/b", add_prefix="state.")
    assert_same(store.read(f"{run}/b"), {"state": {3: tied}})
    with pytest.raises(shardkeep.InvalidArgumentError, match="must end in a dot"):
        store.import_(tmp_path / "in.pt", f"{run}/c", add_prefix="state_")


@pytest.mark.parametrize("strip_prefix", ["", "model."])
def test_folder_comes_back_without_the_prefix_of_its_import(store, run, source, out, strip_prefix):
    store.import_(write_model(source, weights()), f"{run}/a", add_prefix="model.")
    store.export(f"{run}/a", out, "hf", strip_prefix=strip_prefix)
    assert contents(out) == contents(source)
    store.export(f"{run}/a", out, "hf", strip_prefix=strip_prefix, dtype="fp64", force=True)
    assert read_model(out).keys() == weights().keys()


def test_key_that_is_also_a_file_is_explained(cli, run, source):
    write_files(source, {"model.safetensors": {"step": torch.ones(1)}, "step": "3"})
    assert "'step' is both a key and a file's name" in cli.error("import", source, f"{run}/a")


def record(**fields):
    empty = {"version": 1, "models": [], "empty_folders": [], "executables": []}
    return {".shardkeep-import/original.json": json.dumps(empty | fields).encode(), "a": b""}


def model_in(subfolder, name):
    files = [{"name": name, "stretches": []}]
    return [{"packing": "safetensors", "subfolder": subfolder, "prefix": "", "files": files}]


ESCAPES = {
    "parent": lambda _: {"../outside/x": b"x"},
    "inner parent": lambda _: {"a/../../outside/x": b"x"},
    "absolute": lambda outside: {f"{outside}/x": b"x"},
    "link": lambda _: {"link/x": b"x"},
    "file and folder": lambda _: {"a": b"", "a/b": b""},
    "recorded folder": lambda _: record(empty_folders=["../outside/x"]),
    "recorded folder in a link": lambda _: record(empty_folders=["link/x"]),
    "recorded subfolder": lambda _: record(models=model_in("../outside/", "x")),
    "recorded subfolder in a link": lambda _: record(models=model_in("link/", "x")),
    "recorded file": lambda _: record(models=model_in("", "../outside/x")),
}


@pytest.mark.parametrize("format", ["hf", "dcp", "files"])
def test_no_stored_name_leads_outside_the_folder(store, run, tmp_path, out, format):
    outside = write_files(tmp_path / "outside", {"model.safetensors": "mine"})
    out.mkdir()
    (out / "link").symlink_to(outside)
    for escape, files in ESCAPES.items():
        if format == "dcp" and escape.startswith("recorded subfolder in"):
            continue  # A new DCP folder has no use for that name.
        store.save(f"{run}/{escape}", {}, files=files(outside))
        with pytest.raises(shardkeep.InvalidArgumentError, match=r"plain path|link|and a folder"):
            store.export(f"{run}/{escape}", out, format, force=True)
        assert (names_in(outside), names_in(out)) == (["model.safetensors"], ["link"]), escape
