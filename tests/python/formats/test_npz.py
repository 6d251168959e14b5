"""Importing .npz files, with `numpy.load` as the oracle."""

import numpy as np
import pytest

import shardkeep
from compare import assert_same

ARRAYS = {
    "large": np.random.default_rng(0).normal(size=(700, 1001)),  # Several pieces.
    "layer/fortran": np.asfortranarray(np.arange(24, dtype=np.int16).reshape(2, 3, 4)),
    "scalar": np.float32(3),
    "empty": np.zeros((0, 3)),
    "text": np.array(["a", "bc"]),
    "big.endian": np.arange(3, dtype=">f4"),
}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_import_gives_what_numpy_loads(store, cli, run, tmp_path, write):
    write(path := tmp_path / "arrays.npz", np.ones(2), **ARRAYS)
    assert store.import_(path, f"{run}/python").format == "npz"
    cli("import", path, f"{run}/command")
    with np.load(path) as file:
        for name in "python", "command":
            assert_same(store.read(f"{run}/{name}"), dict(file))


def test_an_array_of_objects_needs_allow_pickle(store, name, tmp_path):
    np.savez(path := tmp_path / "objects.npz", config={"lr": 0.1})
    with pytest.raises(shardkeep.UnsafeValueError, match="'config' is an array of objects"):
        store.import_(path, name)
    store.import_(path, name, allow_pickle=True)
    assert store.read(name)["config"].item() == {"lr": 0.1}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("damage", [lambda it: it[:-99], lambda it: it[:999] + b"??" + it[1001:]])
def test_a_damaged_file_is_refused(store, run, tmp_path, write, damage):
    write(path := tmp_path / "arrays.npz", **ARRAYS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"arrays\.npz.*cannot be read"):
        store.import_(path, f"{run}/a")
    assert store.list(run) == []


def test_a_long_header_needs_allow_pickle_as_in_numpy(store, name, tmp_path):
    wide = np.ones(2, [(f"column{i}", "i4") for i in range(900)])
    np.savez(tmp_path / "wide.npz", table=wide)
    with pytest.raises(shardkeep.InvalidArgumentError, match="allow_pickle"):
        store.import_(tmp_path / "wide.npz", name)
    store.import_(tmp_path / "wide.npz", name, allow_pickle=True)
    assert_same(store.read(name), {"table": wide})
