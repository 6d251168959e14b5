"""NumPy's arrays, scalars and random generators."""

import io
import pickle
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import load_file

import shardkeep
from compare import assert_same, raw_bytes
from proxy import Proxy
from ranks import load_as_ranks, results, save_as_ranks

DTYPES = [
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16",
    "bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz",
    "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
]  # fmt: skip
MATRIX = np.arange(35.0).reshape(5, 7)
LARGE = np.arange(100_000.0)  # A replicated tensor of this size is compared only by a sample.


def kinds(store, name):
    return {it.key: it.type.kind for it in store.inspect(name)}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_passes_to_pytorch_and_back_bit_for_bit(store, run, dtype):
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=6 * size)
    array = bits.astype(np.uint8).view(dtype).reshape(2, 3)
    tensor, back = torch.empty(2, 3, dtype=getattr(torch, dtype)), np.zeros_like(array)

    store.save(f"{run}/numpy", {"x": array})
    store.load(f"{run}/numpy", {"x": tensor})
    store.save(f"{run}/torch", {"x": tensor})
    store.load(f"{run}/torch", {"x": back})

    assert raw_bytes(tensor) == array.tobytes() == back.tobytes()
    assert_same(store.read(f"{run}/numpy"), {"x": array})
    assert_same(store.read(f"{run}/torch"), {"x": tensor})


VIEWS = {
    "dense": lambda a: a,
    "transposed": lambda a: a.T,
    "sliced": lambda a: a[1::2, ::3],
    "reversed": lambda a: a[::-1, ::-2],
    "no dimensions": lambda a: a[2, 3, ...],
    "empty": lambda a: a[:0],
    "a field of records": lambda a: np.rec.fromarrays([a, a > 9], names="x,y").view(np.ndarray)[
        "x"
    ],
}


@pytest.mark.parametrize("save", ["save", "async_save"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_saved_and_is_filled_in_place(store, name, view, save):
    source, target = view(MATRIX.copy()), view(np.zeros((5, 7)))
    conjugate = torch.tensor([1j]).conj()  # Both frameworks then copy by callback.
    getattr(store, save)(name, {"a": conjugate, "x": source, "z": conjugate * 2})
    source[...] = -1
    store.wait()
    state = {"x": target}
    store.load(name, state)
    assert state["x"] is target
    assert_same(target, view(MATRIX))
    assert kinds(store, name)["x"] == "tensor"
    assert store.read(name)["a"] == -1j


def test_a_mapped_file_is_saved_and_filled(store, name, tmp_path):
    mapped = np.memmap(tmp_path / "file", np.float64, "w+", shape=(5, 7))
    mapped[:] = MATRIX
    store.save(name, {"x": mapped})
    mapped[:] = 0
    store.load(name, {"x": mapped})
    assert (tmp_path / "file").read_bytes() == MATRIX.tobytes()


def test_shards_are_resharded_within_numpy_and_into_pytorch(store, name):
    rows = [
        {"x": shardkeep.Shard(MATRIX[a:b], (5, 7), (a, 0))} for a, b in [(0, 3), (3, 5), (5, 5)]
    ]
    results(save_as_ranks(store, name, rows))
    flat, columns = np.zeros(20), torch.zeros(5, 2, dtype=torch.float64)
    corners = [np.zeros((2, 2)), np.zeros((1, 3))]
    both = [
        shardkeep.Shard(it, (5, 7), at) for it, at in zip(corners, [(0, 0), (4, 4)], strict=True)
    ]
    wanted = [
        shardkeep.FlatShard(flat, (5, 7), 9),
        shardkeep.Shard(columns, (5, 7), (0, 4)),
        pickle.loads(pickle.dumps(shardkeep.Shard(np.zeros((1, 7)), (5, 7), (2, 0)))),
        shardkeep.LocalShardsContainer(both),
    ]
    results(load_as_ranks(store, name, [{"x": it} for it in wanted]))

    assert_same(flat, MATRIX.flatten()[9:29])
    assert columns.tolist() == MATRIX[:, 4:6].tolist()
    assert [it.tolist() for it in corners] == [MATRIX[:2, :2].tolist(), MATRIX[4:, 4:].tolist()]
    assert wanted[2].tensor.tolist() == MATRIX[2:3].tolist()
    assert_same(store.read(name), {"x": MATRIX})


def test_a_shard_of_tensors_is_a_tensor_and_of_its_declared_class():
    class Mine(shardkeep.Shard):
        pass

    shard = Mine(torch.ones(2), (4,), (1,))
    assert isinstance(shard, Mine) and isinstance(shard, torch.Tensor) and shard.shape == (4,)
    with pytest.raises(shardkeep.InvalidArgumentError, match="not this ndarray"):
        shardkeep.Shard(np.array(["text"]), (4,), (1,))


@pytest.mark.parametrize(
    "target",
    [np.zeros(3), np.zeros((5, 7), np.int8), np.broadcast_to(0.0, (5, 7)), None, np.array(["a"])],
)
def test_an_array_that_does_not_fit_is_replaced_as_a_value_is(store, name, target):
    store.save(name, {"x": MATRIX})
    store.load(name, state := {"x": target})
    assert_same(state, {"x": MATRIX})


def test_containers_of_arrays_take_the_structure_that_was_saved(store, name):
    one, shared, kept = np.ones(2), np.zeros(2), np.zeros(2)
    saved = {"long": [one, one * 2], "short": [one], "none": [], "dict": {"a": one, "b": one}}
    saved |= {"twice": [one * 3, one * 4], "was": None}
    state = {"long": [kept], "short": [np.zeros(2), np.zeros(3)], "none": [np.zeros(1)]}
    state |= {"dict": {"a": np.zeros(2)}, "twice": [shared, shared], "was": np.zeros(2)}
    store.save(name, saved)
    store.load(name, state)
    assert_same(state, saved)
    assert state["long"][0] is kept


def test_a_tensor_that_does_not_fit_an_array_is_an_error(store, name):
    store.save(name, {"x": torch.tensor([1.5, 70_000.0])})
    for target, problem in (np.zeros(3, "f4"), "has shape"), (np.zeros(2), "cast=True"):
        with pytest.raises(shardkeep.StateMismatchError, match=problem):
            store.load(name, {"x": target})
    for dtype in np.float64, ml_dtypes.bfloat16:
        wide = np.zeros(2, dtype)
        assert store.load(name, {"x": wide}, cast=True).cast == ["x"]
        assert_same(wide, np.array([1.5, 70_000.0]).astype(dtype))
    for dtype, lost in (np.float16, "70000"), (ml_dtypes.float8_e4m3fn, "70000"), (np.int64, "1.5"):
        with pytest.raises(shardkeep.StateMismatchError, match=f"it holds {lost}"):
            store.load(name, {"x": np.zeros(2, dtype)}, cast=True)


def nudged(array, index):
    array = array.copy()
    array[index] += 1
    return array


DIFFERENCES = {
    "one element": [LARGE, nudged(LARGE, 7001), LARGE],
    "shape": [np.ones(2), np.ones((3, 1)), np.ones(0)],
    "dtype": [np.ones(2), np.ones(2, np.int64), np.ones(2)],
    "a value first": [None, LARGE, "text"],
    "an array first": [LARGE, None, None],
    "framework": [LARGE, torch.from_numpy(LARGE), LARGE],
}


@pytest.mark.filterwarnings("ignore:ranks hold different values")
@pytest.mark.parametrize("held", DIFFERENCES.values(), ids=DIFFERENCES)
def test_arrays_may_differ_between_ranks_as_values_may(store, run, held):
    states = [{"x": it, "same": MATRIX} for it in held]
    for _ in range(2):  # The second time, from the cached plan and with every piece reused.
        reports = results(save_as_ranks(store, f"{run}/a", states, overwrite=True))
        assert reports[0].differing_keys == ["x"]
    store.copy(f"{run}/a", f"{run}-elsewhere/a")

    for name in f"{run}/a", f"{run}-elsewhere/a":
        loaded = [{"x": None, "same": np.zeros((5, 7))} for _ in held]
        results(load_as_ranks(store, name, loaded))
        assert_same(loaded, states)
        alone = {"x": None}
        assert store.load(name, alone).per_rank_fallbacks == ["x"]
        assert_same(alone["x"], held[0])
        assert_same(store.read(name), states[0])
        assert [it.replicas_differ for it in store.inspect(name, stats=True)] == [True, False]
    assert store.verify(run).damage == []


@pytest.mark.filterwarnings("ignore:ranks hold different values")
def test_each_rank_gets_its_own_list_of_arrays_after_a_restart(own_server, name):
    states = [{"seen": [np.ones(n + 1)] * n} for n in (2, 0, 1)] + [{}]
    with shardkeep.connect(own_server.address) as store:
        results(save_as_ranks(store, name, states))
        own_server.kill()
        own_server.start()
        loaded = [{"seen": [np.zeros(1)] * 3} for _ in range(3)] + [{}]
        results(load_as_ranks(store, name, loaded))
    assert_same(loaded, states)


def test_per_rank_arrays_are_filled_or_replaced(store, name):
    results(save_as_ranks(store, name, [{"x": shardkeep.PerRank(np.ones(n))} for n in (2, 3)]))
    fresh = [np.zeros(2), np.zeros(2)]
    states = [{"x": shardkeep.PerRank(it)} for it in fresh]
    results(load_as_ranks(store, name, states))
    assert_same([it["x"].value for it in states], [np.ones(2), np.ones(3)])
    assert states[0]["x"].value is fresh[0]


VALUES = [
    np.float64(0.1), np.float32("nan"), np.int8(-3), np.bool_(True), np.complex64(1j),
    ml_dtypes.bfloat16(1.5), np.str_("é"), np.str_(""), np.datetime64("2026-01-02"),
    np.array(["a", "bc"]), np.arange(3, dtype=">i4"), np.array([[1, 2]], "m8[s]"),
    np.array([(1, [2.0, 3.0])], [("a", "i1"), ("b", "f4", (2,))]),
    np.array([1, -2], ml_dtypes.int4),
    np.array([[None, "a"], [[1], {"b": 2}]], object), [np.float32(1), (np.int64(2),)],
]  # fmt: skip


@pytest.mark.parametrize("value", VALUES, ids=lambda it: repr(it)[:30])
def test_scalars_and_arrays_that_are_not_tensors_need_no_pickle(store, name, value):
    store.save(name, {"x": value})
    assert kinds(store, name) == {"x": "value"}
    assert_same(store.read(name), {"x": value})


RECORDS = {
    "out of order": np.array([(1, 2)], [("a", "u2"), ("b", "u4")])[["b", "a"]],
    "bfloat16": np.ones(2, [("a", ml_dtypes.bfloat16)]),
    "nested": np.ones(2, [("a", [("b", ml_dtypes.float8_e5m2, (2,))])]),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_records_that_no_header_describes_keep_their_fields(store, name, kind):
    with pytest.warns(shardkeep.CheckpointWarning, match="pickled"):
        store.save(name, {"x": RECORDS[kind]})
    loaded = store.read(name, allow_pickle=True)["x"]
    assert loaded.dtype == RECORDS[kind].dtype
    assert (loaded == RECORDS[kind]).all()


def test_a_subclass_keeps_what_it_adds_to_an_array(store, name):
    with pytest.warns(shardkeep.CheckpointWarning, match="pickled"):
        store.save(name, {"x": np.ma.masked_array([1, 2], [True, False])})
    assert store.read(name, allow_pickle=True)["x"].tolist() == [None, 2]


@pytest.mark.parametrize("algorithm", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_random_state_carries_on_without_a_pickle(store, name, algorithm):
    def make(seed):
        bits = getattr(np.random, algorithm)
        return {"new": np.random.Generator(bits(seed)), "old": np.random.RandomState(bits(seed))}

    def draws(state):
        return [
            *(it.normal(size=3).tolist() for it in state.values()),
            state["new"].spawn(1)[0].random(),
        ]

    original, resumed = make(1), make(2)
    draws(original)
    store.save(name, original)
    store.load(name, dict(resumed))  # The generators themselves are set.
    assert draws(resumed) == draws(store.read(name)) == draws(original)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saver", ["store", "dcp", "async dcp"])
@pytest.mark.parametrize("loader", ["store", "dcp"])
def test_both_interfaces_keep_the_global_random_state(server, store, name, saver, loader):
    saved = {"rng": np.random.RandomState(1).get_state(), "x": MATRIX, "list": [MATRIX, MATRIX + 1]}
    fresh = {"rng": np.random.RandomState(2).get_state(), "x": np.zeros(1), "list": []}
    if saver == "store":
        store.save(name, saved)
    elif saver == "dcp":
        dcp.save(saved, storage_writer=shardkeep.Writer(server.url(name)))
    else:
        dcp.async_save(saved, storage_writer=shardkeep.Writer(server.url(name))).result()
    if loader == "store":
        store.load(name, fresh)
    else:
        dcp.load(fresh, storage_reader=shardkeep.Reader(server.url(name)))
    assert_same(fresh, saved)


def test_arrays_that_an_earlier_release_pickled_still_load(store, name, monkeypatch):
    saved = {"x": MATRIX, "rng": np.random.RandomState(1).get_state(), "list": [MATRIX]}

    def as_released(key, value):
        torch.save(value.item, buffer := io.BytesIO())
        return b"T" + buffer.getvalue()

    with monkeypatch.context() as patch:
        patch.setattr("shardkeep._state.values.encode", as_released)
        store.save(name, {key: SimpleNamespace(item=it) for key, it in saved.items()})
    fresh = {
        "x": np.zeros((5, 7)),
        "rng": np.random.RandomState(2).get_state(),
        "list": [np.ones(1)] * 2,
    }
    store.load(name, fresh, allow_pickle=True)
    assert_same(fresh, saved)


def test_a_server_without_the_feature_gets_values_and_refuses_shards(server, store, name):
    def hide_the_feature(chunk):
        chunk[:] = chunk.replace(b"\x12\x05numpy", b"\x12\x05other")

    proxy = Proxy(server)
    for _ in range(9):
        proxy.once("down", lambda chunk: b"\x12\x05numpy" in chunk, hide_the_feature)
    with shardkeep.connect(proxy.address) as old:
        old.save(name, {"x": MATRIX})
        with pytest.raises(shardkeep.FailedPreconditionError, match="lacks the feature 'numpy'"):
            old.save(name, {"x": shardkeep.Shard(MATRIX, (5, 7), (0, 0))}, overwrite=True)
    proxy.close()
    assert kinds(store, name) == {"x": "value"}
    store.load(name, state := {"x": np.zeros((5, 7))})
    assert_same(state, {"x": MATRIX})


def test_arrays_are_exported_as_tensors_or_as_arrays(store, name, tmp_path):
    store.save(name, {"x": MATRIX})
    store.export(name, tmp_path / "out.safetensors")
    store.export(name, tmp_path / "out.pt")
    assert_same(load_file(tmp_path / "out.safetensors"), {"x": MATRIX})
    assert_same(torch.load(tmp_path / "out.pt", weights_only=False), {"x": MATRIX})
