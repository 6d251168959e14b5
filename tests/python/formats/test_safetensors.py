"""Single safetensors files, judged by the safetensors package and by PyTorch."""

import json
import struct

import pytest
import safetensors
import torch
from safetensors.torch import _SIZE, load_file, load_model, save_file, save_model

import shardkeep
from weight_files import assert_same_tensors, names_in, random_bits, raw_safetensors, weights

FLOATS = [dtype for dtype in _SIZE if dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2]


def test_every_dtype_round_trips_bit_for_bit(cli, store, run, tmp_path):
    tensors = {
        f"{dtype}{shape}": random_bits(dtype, shape)
        for dtype in _SIZE
        for shape in [(3, 5), (), (0,), (4, 0, 2)]
        if shape or dtype != torch.float4_e2m1fn_x2  # The package cannot write that one.
    }
    save_file(tensors, tmp_path / "in.safetensors")
    cli("import", tmp_path / "in.safetensors", f"{run}/a")
    assert_same_tensors(store.read(f"{run}/a"), tensors)
    cli("export", f"{run}/a", tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), tensors)


def test_tensor_larger_than_a_portion_round_trips(cli, run, tmp_path):
    tensors = {"big": random_bits(torch.int16, (4099, 9001)), "after": torch.ones(3).byte()}
    save_file(tensors, tmp_path / "in.safetensors")
    cli("import", tmp_path / "in.safetensors", f"{run}/a")
    cli("export", f"{run}/a", tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), tensors)


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def test_ties_survive_save_model_and_load_model(cli, store, run, tmp_path):
    model, restored = tied_model(), tied_model()
    save_model(model, tmp_path / "in.safetensors")
    cli("import", tmp_path / "in.safetensors", f"{run}/a")
    state = store.read(f"{run}/a")
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()

    cli("export", f"{run}/a", tmp_path / "all.safetensors")
    assert_same_tensors(load_file(tmp_path / "all.safetensors"), model.state_dict())
    cli("export", f"{run}/a", tmp_path / "one.safetensors", "--drop-tied")
    assert len(load_file(tmp_path / "one.safetensors")) == 3
    load_model(restored, tmp_path / "one.safetensors")
    assert_same_tensors(restored.state_dict(), model.state_dict())


def test_metadata_is_kept(cli, run, tmp_path):
    metadata = {"format": "pt", "licence": 'café "x"\n'}
    save_file(weights(), tmp_path / "in.safetensors", metadata)
    cli("import", tmp_path / "in.safetensors", f"{run}/a")
    assert cli.json("export", f"{run}/a", tmp_path / "out.safetensors")["left_out"] == {}
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == metadata


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_dtype_rounds_as_pytorch_does(store, run, tmp_path, target):
    halves = torch.arange(-(2**15), 2**15).short()
    # Every float32 whose low bits lie at or beside a tie, for either 16-bit dtype.
    low_bits = torch.tensor([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000])
    state = {str(dtype): random_bits(dtype, (20_000,)) for dtype in FLOATS} | {
        "every bfloat16": halves.view(torch.bfloat16),
        "every float16": halves.clone().view(torch.float16),
        "ties": ((halves.long() << 16)[:, None] | low_bits).int().view(torch.float32),
        "doubles": torch.randn(20_000, dtype=torch.float64, generator=torch.manual_seed(0)),
    }
    others = {"counts": torch.arange(5), "complex": torch.tensor([0.1 + 2j])}
    store.save(f"{run}/a", state | others)
    with pytest.warns(shardkeep.CheckpointWarning) if target != torch.float64 else torch.no_grad():
        store.export(f"{run}/a", tmp_path / "out.safetensors", dtype=target)

    exported = load_file(tmp_path / "out.safetensors")
    assert_same_tensors({key: exported[key] for key in others}, others)
    for key, tensor in state.items():
        actual, expected = exported[key], tensor.to(target)
        assert torch.equal(actual.isnan(), expected.isnan()), key
        assert_same_tensors({key: actual[~actual.isnan()]}, {key: expected[~expected.isnan()]})


def test_overflow_is_reported(cli, store, run, tmp_path):
    store.save(f"{run}/a", {"big": torch.tensor([7e4]), "mask": torch.tensor([-torch.inf])})
    (note,) = cli.json("export", f"{run}/a", tmp_path / "o.safetensors", "--dtype", "fp16")["notes"]
    assert note.endswith("became infinite in 'big'")


def test_keys_and_prefix_choose_what_is_written(cli, store, run, tmp_path):
    store.save(f"{run}/a", {"model": weights(), "optimizer": weights()})
    out = tmp_path / "out.safetensors"
    assert "no key matches 'modle'" in cli.error("export", f"{run}/a", out, "--keys", "modle")
    assert "no key starts with 'x.'" in cli.error("export", f"{run}/a", out, "--strip-prefix", "x.")
    assert "strip 'model.'" in cli.error("export", f"{run}/a", out, "--strip-prefix", "model")
    cli("export", f"{run}/latest", out, "--keys", "model.*", "--strip-prefix", "model.")
    assert_same_tensors(load_file(out), weights())


def test_what_the_format_cannot_hold_is_listed(cli, store, run, tmp_path):
    state = {"w": torch.ones(2), "step": 7, "z": torch.ones(2, dtype=torch.complex128)}
    store.save(f"{run}/a", state, files={"notes.txt": b"hello"})
    report = cli.json("export", f"{run}/a", tmp_path / "out.safetensors")
    assert report["left_out"] == {
        "step": "not a tensor",
        "z": "safetensors has no complex128",
        "notes.txt": "an attached file",
    }
    assert "not a tensor" in cli("export", f"{run}/a", tmp_path / "text.safetensors")
    with pytest.warns(shardkeep.CheckpointWarning, match="no place for 'step'"):
        store.export(f"{run}/a", tmp_path / "python.safetensors")


def test_existing_file_is_replaced_only_by_force(cli, store, run, tmp_path):
    store.save(f"{run}/a", weights())
    out = tmp_path / "out.safetensors"
    out.write_text("mine")
    assert "already holds 'out.safetensors'" in cli.error("export", f"{run}/a", out, code=4)
    assert out.read_text() == "mine"
    cli("export", f"{run}/a", out, "--force")
    assert_same_tensors(load_file(out), weights())
    assert names_in(tmp_path) == ["out.safetensors"]


def u8(begin, end, **fields):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]} | fields


ONE = json.dumps({"a": u8(0, 2)}).encode()


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (ONE, b"\1\2"),
        (ONE + b" " * 1000, b"\1\2"),
        ({"__metadata__": None, "a": u8(0, 2)}, b"\1\2"),
        ({"b": u8(1, 2), "none": u8(1, 1), "权重": u8(0, 1)}, b"\1\2"),
        ({}, b""),
        ({"__metadata__": {"format": "pt"}}, b""),
    ],
    ids=["unaligned", "padded", "null metadata", "out of order", "no tensors", "only metadata"],
)
def test_ordinary_files_just_work(cli, run, tmp_path, header, body):
    path = tmp_path / "mes modèles" / "poids (1).safetensors"
    path.parent.mkdir()
    path.write_bytes(raw_safetensors(header, body))
    cli("import", path, f"{run}/a")
    cli("export", f"{run}/a", path.with_stem("copie é"))
    assert_same_tensors(load_file(path.with_stem("copie é")), load_file(path))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"

BAD_FILES = {
    "truncated header: it needs 8 bytes, but the file has 0": b"",
    f"truncated header: it needs {8 + len(ONE)} bytes, but the file has 20": raw_safetensors(ONE)[
        :20
    ],
    "oversized header": struct.pack("<Q", 2**64 - 1) + ONE,
    "describes 2 bytes of tensors, but 1 follow": raw_safetensors(ONE, b"x"),
    "describes 2 bytes of tensors, but 3 follow": raw_safetensors(ONE, b"xyz"),
    "'a' and 'b' overlap": raw_safetensors({"a": u8(0, 2), "b": u8(1, 3)}, b"xyz"),
    "'a' are out of range": raw_safetensors({"a": u8(90, 92)}, b"xy"),
    "leave a gap": raw_safetensors({"a": u8(0, 1), "b": u8(2, 3)}, b"xyz"),
    "not a range of bytes": raw_safetensors({"a": u8(0, 2, data_offsets=[-2, 0])}, b"xy"),
    "takes 3 bytes": raw_safetensors({"a": u8(0, 2, shape=[3])}, b"xy"),
    "'a': ": raw_safetensors({"a": u8(0, 0, shape=[2**32, 2**32])}),
    "duplicate key 'a'": raw_safetensors(ONE[:-1] + b"," + ONE[1:], b"xy"),
    "unknown dtype 'F7'": raw_safetensors({"a": u8(0, 2, dtype="F7")}, b"xy"),
    "'F6_E2M3' packs four numbers in three bytes": raw_safetensors(
        {"a": u8(0, 3, dtype="F6_E2M3", shape=[4])}, b"xyz"
    ),
    "not valid UTF-8 JSON": raw_safetensors(ONE.replace(b'"a"', b'"\xff"'), b"xy"),
    "not a JSON object": raw_safetensors([]),
    "Git LFS pointer": LFS_POINTER,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_is_refused_by_name_and_cause(cli, store, run, tmp_path, cause):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(BAD_FILES[cause])
    message = cli.error("import", path, f"{run}/a")
    assert f"{path}: " in message and cause in message
    assert store.list(run) == []
