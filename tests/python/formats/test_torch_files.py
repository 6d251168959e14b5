"""`torch.save` files, and the command's handover to Python."""

import argparse
import os
import zipfile
from collections import OrderedDict, UserDict

import pytest
import torch
from safetensors.torch import _SIZE, load_file

import shardkeep
from command_line import CommandLine
from compare import assert_same
from weight_files import (
    assert_same_tensors,
    names_in,
    random_bits,
    read_model,
    weights,
    write_model,
)


def training_state():
    table = torch.arange(24.0).view(4, 6)
    return {
        "model": OrderedDict({"embed.weight": table, "head.weight": table}),
        "views": {"transposed": table.t(), "slice": table[1:3, ::2], "wide": table[0].expand(2, 6)},
        "optimizer": {
            "state": {0: {"step": torch.tensor(3.0), "moment": torch.empty(0, 3)}},
            "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0]}],
        },
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "rng": (torch.arange(5).byte(), None),
        "nothing": {},
        "note": "café",
    }


def test_command_round_trips_nesting_values_and_ties(cli, store, run, tmp_path):
    torch.save(training_state(), tmp_path / "état 1.pt")
    report = cli.json("import", tmp_path / "état 1.pt", f"{run}/a", "--step", 9, "--label", "k=v")
    assert (report["format"], report["notes"]) == ("torch", [])
    assert (report["checkpoint"]["step"], report["checkpoint"]["labels"]) == (9, {"k": "v"})
    assert_same(store.read(f"{run}/a"), training_state())

    assert cli.json("export", f"{run}/a", tmp_path / "out.pt")["files"] == ["out.pt"]
    for mmap in (False, True):
        state = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
        assert_same(state, training_state())
        assert state["model"]["embed.weight"] is state["model"]["head.weight"]


def test_every_dtype_round_trips(store, run, tmp_path):
    dtypes = [*_SIZE, torch.complex128]
    tensors = {f"{d}{s}": random_bits(d, s) for d in dtypes for s in [(3, 5), (), (0, 2)]}
    tensors["large"] = random_bits(torch.int16, (4099, 4101)).t()
    torch.save(tensors, tmp_path / "in.pt")
    store.import_(tmp_path / "in.pt", f"{run}/a")
    store.export(f"{run}/a", tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt"), tensors)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_unusual_keys_and_tensors_round_trip(store, run, tmp_path):
    keys = [1, "1", (1, 2), None, "", "\udc80", "a.b"]
    state = {key: torch.tensor(i) for i, key in enumerate(keys)} | {"a": {"b": {1, 2}}}
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    torch.save(
        state | {"sparse": torch.eye(2).to_sparse(), "quantized": quantized}, tmp_path / "in.pt"
    )
    store.import_(tmp_path / "in.pt", f"{run}/a")
    store.export(f"{run}/a", tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt")
    assert torch.equal(exported.pop("sparse").to_dense(), torch.eye(2))
    assert torch.equal(exported.pop("quantized"), quantized)
    assert_same(exported, state)


def test_tensor_saved_from_a_tpu_imports(store, run, tmp_path):
    class OnTpu:
        def __reduce__(self):  # As a tensor there is pickled.
            rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
            return rebuild, (torch.ones(2), torch.float32, "xla:0", False)

    torch.save({"w": OnTpu()}, tmp_path / "in.pt")
    store.import_(tmp_path / "in.pt", f"{run}/a")
    assert_same(store.read(f"{run}/a"), {"w": torch.ones(2)})


def test_container_that_loses_its_class_gets_a_note(store, run, tmp_path):
    torch.save({"config": UserDict(lr=0.1)}, tmp_path / "in.pt")
    with pytest.warns(shardkeep.CheckpointWarning, match="plain ones: UserDict"):
        store.import_(tmp_path / "in.pt", f"{run}/a", allow_pickle=True)


class Config:
    """The command's Python cannot import this module."""


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
def test_class_that_the_command_cannot_import_is_named(cli, store, run, tmp_path):
    store.save(f"{run}/a", {"config": Config()})
    error = cli.error("export", f"{run}/a", tmp_path / "out.pt", "--allow-pickle")
    assert "'config' cannot be unpickled: No module named 'test_torch_files'" in error


def test_tensor_without_data_is_refused(store, run, tmp_path):
    torch.save({"w": torch.empty(2, device="meta")}, tmp_path / "in.pt")
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"in\.pt: 'w' has no data"):
        store.import_(tmp_path / "in.pt", f"{run}/a")


def test_export_selects_strips_and_converts(store, run, tmp_path):
    store.save(f"{run}/a", {"model": weights(), "step": 3})
    options = {"keys": "model", "strip_prefix": "model.", "dtype": torch.bfloat16}
    store.export(f"{run}/a", tmp_path / "out.pt", **options)
    assert_same(torch.load(tmp_path / "out.pt"), {k: t.bfloat16() for k, t in weights().items()})


def test_model_folder_with_or_without_an_index(store, run, tmp_path):
    folder = write_model(tmp_path / "model", weights(), torch.save, "pytorch_model", "bin")
    store.import_(folder, f"{run}/indexed")
    for path in folder.glob("pytorch_model*"):
        path.unlink()
    torch.save(weights(), folder / "pytorch_model.bin")
    store.import_(folder, f"{run}/single")
    for name in ("indexed", "single"):
        assert_same_tensors(store.read(f"{run}/{name}"), weights())
        assert list(store.read_files(f"{run}/{name}")) == ["config.json"]


def test_format_from_before_zip_files(store, run, tmp_path):
    torch.save(weights(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.warns(shardkeep.CheckpointWarning, match="read whole"):
        store.import_(tmp_path / "old.pth", f"{run}/a")
    assert_same(store.read(f"{run}/a"), weights())


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_later_pickle_protocols_need_no_allow_pickle(store, run, tmp_path, protocol):
    text = "x" * 2000
    state = training_state() | {"bytes": [b"\0\xff", bytearray(b"\x80")], "texts": [text, text]}
    torch.save(state, tmp_path / "in.pt", pickle_protocol=protocol)
    store.import_(tmp_path / "in.pt", f"{run}/a")
    assert_same(store.read(f"{run}/a"), state)


def test_what_the_safe_reader_lacks_is_not_blamed_on_the_contents(store, run, tmp_path):
    torch.save({"seen": {1, 2}}, tmp_path / "set.pt", pickle_protocol=4)
    with pytest.raises(shardkeep.UnsafeValueError, match="needs a part of pickle protocol 4"):
        store.import_(tmp_path / "set.pt", f"{run}/a")
    store.import_(tmp_path / "set.pt", f"{run}/a", allow_pickle=True)
    assert store.read(f"{run}/a") == {"seen": {1, 2}}


def test_dtype_of_a_newer_pytorch_is_named(store, run, tmp_path):
    torch.save({"w": torch.ones(2, dtype=torch.uint16)}, tmp_path / "old.pt")
    with (
        zipfile.ZipFile(tmp_path / "old.pt") as old,
        zipfile.ZipFile(tmp_path / "in.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\nuint16\n", b"\nbcomplex99\n"))
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"torch\.bcomplex99, which PyTorch"):
        store.import_(tmp_path / "in.pt", f"{run}/a")


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("zipped", [True, False])
def test_sparse_index_outside_its_tensor_is_refused(store, run, tmp_path, zipped):
    bad = torch.sparse_coo_tensor([[900]], [1.0], (3,), check_invariants=False)
    torch.save({"w": bad}, tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(shardkeep.InvalidArgumentError, match="inconsistent with indices"):
        store.import_(tmp_path / "in.pt", f"{run}/a")
    assert not torch.sparse.check_sparse_tensor_invariants.is_enabled()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("outer", "options"),
    [
        (lambda state: state, {}),
        (lambda state: state, {"keys": "net", "strip_prefix": "net."}),
        (lambda state: {"model": state}, {"strip_prefix": "model."}),
        (lambda state: {"model": state, "n": 1}, {"keys": "*.net", "strip_prefix": "model.net."}),
    ],
)
def test_module_versions_survive(store, run, tmp_path, outer, options):
    """A quantized module reads other keys if `_metadata` does not give its version."""

    def quantized():
        parts = OrderedDict(net=torch.nn.Sequential(torch.nn.Linear(2, 2)))
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(parts))

    old, new = quantized(), quantized()
    torch.save(outer(old.state_dict()), tmp_path / "in.pt")
    store.import_(tmp_path / "in.pt", f"{run}/a")
    store.export(f"{run}/a", tmp_path / "out.pt", **options)
    part = new.net if "keys" in options else new
    exported = torch.load(tmp_path / "out.pt")
    assert exported._metadata == part.state_dict()._metadata
    part.load_state_dict(exported)
    assert torch.equal(new(torch.ones(1, 2)), old(torch.ones(1, 2)))


def test_safetensors_pass_over_module_versions_silently(store, run, tmp_path):
    torch.save(state := torch.nn.BatchNorm1d(2).state_dict(), tmp_path / "in.pt")
    store.import_(tmp_path / "in.pt", f"{run}/a")
    assert store.export(f"{run}/a", tmp_path / "out.safetensors").left_out == {}
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), state)


def test_configuration_is_imported_unresolved(store, run, tmp_path):
    from omegaconf import OmegaConf

    items = {"out": "${hydra:runtime.cwd}", "seed": "???"}
    torch.save({"config": OmegaConf.create(items), "w": torch.ones(2)}, tmp_path / "in.ckpt")
    assert store.import_(tmp_path / "in.ckpt", f"{run}/a", allow_pickle=True).notes == []
    assert OmegaConf.to_container(store.read(f"{run}/a")["config"]) == items
    store.export(f"{run}/a", tmp_path / "out.pt")
    assert (
        OmegaConf.to_container(torch.load(tmp_path / "out.pt", weights_only=False)["config"])
        == items
    )


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (True, 4), (False, 2)])
def test_code_in_a_file_does_not_run(store, run, tmp_path, zipped, protocol):
    state = {"x": MakesFolder(tmp_path / "ran")}
    torch.save(
        state, tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    with pytest.raises(shardkeep.UnsafeValueError, match=r"in\.pt: .*--allow-pickle"):
        store.import_(tmp_path / "in.pt", f"{run}/a")
    assert names_in(tmp_path) == ["in.pt"]
    assert store.list(run) == []


def test_objects_need_allow_pickle_both_ways(cli, store, run, tmp_path):
    state = {"arguments": argparse.Namespace(lr=0.1), "w": torch.ones(3)}
    torch.save(state, tmp_path / "in.pt")
    assert "--allow-pickle" in cli.error("import", tmp_path / "in.pt", f"{run}/a")
    cli("import", tmp_path / "in.pt", f"{run}/a", "--allow-pickle")
    with pytest.raises(shardkeep.UnsafeValueError, match="'arguments'"):
        store.export(f"{run}/a", tmp_path / "out.pt")
    store.export(f"{run}/a", tmp_path / "out.pt", allow_pickle=True)
    assert_same(torch.load(tmp_path / "out.pt", weights_only=False), state)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-300], "truncated"),
        (lambda data: data.replace(b"\0\0\x7a\x44", b"\0\0\x7a\x45"), "fails its checksum"),
        (lambda data: b"", "empty"),
        (lambda data: b"<!DOCTYPE html>", "not a safetensors file, a .npz file or"),
    ],
)
def test_damaged_file_is_refused(store, run, tmp_path, damage, cause):
    torch.save(weights(), path := tmp_path / "in.pt")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(shardkeep.InvalidArgumentError, match=rf"in\.pt: .*{cause}"):
        store.import_(path, f"{run}/a")
    assert store.list(run) == []


def test_without_python_the_command_says_how_to_get_it(server, store, run, tmp_path):
    cli = CommandLine(server.address, SHARDKEEP_PYTHON=str(tmp_path / "no-python"))
    store.save(f"{run}/a", weights())
    assert "pip install" in cli.error("export", f"{run}/a", tmp_path / "out.pt", code=8)
    cli("export", f"{run}/a", tmp_path / "out.safetensors")
    assert names_in(tmp_path) == ["out.safetensors"]


def test_convert_needs_no_server_and_leaves_nothing_else(tmp_path):
    torch.save({"model": weights(), "step": 3}, tmp_path / "in.pt")
    with pytest.warns(shardkeep.CheckpointWarning, match="'step'"):
        shardkeep.convert(tmp_path / "in.pt", tmp_path / "hf", "hf", strip_prefix="model.")
    assert_same_tensors(read_model(tmp_path / "hf"), weights())
    shardkeep.convert(tmp_path / "hf", tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), weights())
    with pytest.raises(shardkeep.AlreadyExistsError):
        shardkeep.convert(tmp_path / "hf", tmp_path / "in.pt")
    assert names_in(tmp_path) == ["hf", "in.pt", "out.safetensors"]
