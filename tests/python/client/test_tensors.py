"""Every kind of unsharded tensor."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import shardkeep
from compare import assert_same
from random_states import DTYPES, random_tensor

VIEWS = {
    "transposed": lambda t: t.permute(3, 1, 0, 2),
    "strided": lambda t: t[1:, ::2, :, 1::3],
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "conjugate": lambda t: t.conj(),
    "negative": lambda t: t.conj().imag,
    "one element": lambda t: t[1, 2, 3, 4],
    "conjugate element": lambda t: t[1, 2, 3, 4].conj(),
    "empty": lambda t: t[:, :0],
    "parameter": torch.nn.Parameter,
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_round_trips(store, name):
    state = {str(dtype): random_tensor([5, 3], dtype) for dtype in DTYPES}
    assert len(state) > 40
    store.save(name, state)
    assert_same(store.read(name), state)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_save_and_load_their_own_elements(store, name, view):
    saved = view(torch.randn(3, 4, 5, 6, dtype=torch.cfloat))
    store.save(name, {"t": saved})
    assert_same(store.read(name), {"t": saved})

    actual, expected = (torch.zeros(3, 4, 5, 6, dtype=torch.cfloat) for _ in range(2))
    target, reference = view(actual), view(expected)
    store.load(name, {"t": target})
    reference.detach().copy_(saved)
    assert_same((target, actual), (reference, expected))


def test_views_of_many_pieces_round_trip(store, name):
    whole = torch.randn(700, 1500, dtype=torch.cfloat)
    state = {"transposed": whole.t(), "conjugate": whole.conj()}
    store.save(name, state)
    target = {
        "transposed": torch.empty_like(whole).t().conj(),
        "conjugate": torch.empty_like(whole),
    }
    store.load(name, target)
    assert all(torch.equal(target[key], state[key]) for key in state)


def test_an_expanded_tensor_is_saved_but_not_filled(store, name):
    expanded = torch.arange(3.0).expand(4, 3)
    store.save(name, {"t": expanded})
    assert_same(store.read(name)["t"], expanded)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'t'.*share memory"):
        store.load(name, {"t": expanded})


def test_tied_tensors_are_stored_once_and_come_back_tied(store, name):
    weight = torch.randn(100, 10)
    state = {"embed": weight, "head": weight.detach(), "transposed": weight.t()}
    assert store.save(name, state).sent_bytes == 2 * weight.nbytes
    back = store.read(name)
    assert_same(back, state)
    assert back["embed"] is back["head"]

    untied = {"embed": torch.zeros(100, 10), "head": torch.zeros(100, 10)}
    store.load(name, untied)
    assert_same(untied, {"embed": weight, "head": weight})
    assert_same(store.read(name, keys="head"), {"head": weight})


def test_views_of_one_buffer_are_tied_only_if_they_are_the_same_tensor(store, name):
    flat = torch.randn(12)
    state = {"flat": flat, "bits": flat.view(torch.int32), "grid": flat.view(3, 4)}
    state |= {"embed": flat[:6], "head": flat[:6]}
    store.async_save(name, state).result()
    back = store.read(name)
    assert_same(back, state)
    assert back["embed"] is back["head"]


def test_a_tie_does_not_hide_tensors_that_were_saved_different(store, name):
    store.save(name, {"a": torch.ones(3), "same": torch.ones(3), "other": torch.zeros(3)})
    tied = torch.zeros(3)
    store.load(name, {"a": tied, "same": tied})
    assert_same(tied, torch.ones(3))
    with pytest.raises(shardkeep.StateMismatchError, match="'other' differs from 'a'"):
        store.load(name, {"a": tied, "other": tied})


def test_meta_tensors_are_given_memory_by_a_load_and_refused_by_a_save(store, name):
    saved = {"t": torch.randn(3, 2)}
    store.save(name, saved)
    state = {"t": torch.empty(3, 2, device="meta")}
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'t'.*meta"):
        store.save(name, state, overwrite=True)
    store.load(name, state)
    assert_same(state, saved)


@pytest.mark.parametrize("kept_bytes", [0, 16])
def test_a_tensor_whose_storage_was_shrunk_is_refused(store, name, kept_bytes):
    store.save(name, {"t": torch.ones(1000)})
    freed = torch.ones(1001)[1:]
    freed.untyped_storage().resize_(kept_bytes)
    for call in (store.load, lambda *args: store.save(*args, overwrite=True)):
        with pytest.raises(shardkeep.InvalidArgumentError, match=r"'t'.*freed"):
            call(name, {"t": freed})


def test_a_subclass_that_wraps_tensors_is_read_and_filled_through_its_own_copy(store, name):
    values = torch.randn(4)
    store.save(name, {"t": values})
    state = {"t": TwoTensor(torch.zeros(4), torch.zeros(4))}
    store.load(name, state)
    assert_same((state["t"].a, state["t"].b), (values, values))


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_tensors_round_trip_as_values(store, name, layout):
    store.save(name, {"t": torch.eye(3).to_sparse(layout=layout)})
    state = {"t": torch.zeros(3, 3).to_sparse(layout=layout)}
    store.load(name, state)
    assert state["t"].layout == layout
    assert_same(state["t"].to_dense(), torch.eye(3))


def test_autograd_notices_a_load(store, name):
    store.save(name, {"w": torch.ones(2)})
    weight = torch.zeros(2, requires_grad=True)
    loss = (weight * weight).sum()
    store.load(name, {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_filled(store, name):
    store.save(name, {"same": torch.ones(2), "cast": torch.ones(2)})
    with torch.inference_mode():
        state = {"same": torch.zeros(2), "cast": torch.zeros(2).half()}
    store.load(name, state, cast=True)
    assert_same(state, {"same": torch.ones(2), "cast": torch.ones(2).half()})


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([0.1, -65504, float("inf"), float("nan")], torch.float32, torch.float16),
        ([0.1, 448], torch.bfloat16, torch.float8_e4m3fn),
        ([0.5, 448], torch.float8_e4m3fn, torch.float32),
        ([-128, 127], torch.int64, torch.int8),
        ([3.0], torch.float32, torch.int64),
        ([1.5], torch.float32, torch.complex64),
    ],
)
def test_a_cast_rounds_as_pytorch_does(store, name, values, source, target):
    saved = torch.tensor(values).to(source)
    store.save(name, {"t": saved})
    state = {"t": torch.empty(len(values), dtype=target)}
    store.load(name, state, cast=True)
    assert_same(state["t"], saved.to(target))


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (70000, torch.float32, torch.float16),
        (1000, torch.float32, torch.float8_e4m3fn),
        (float("inf"), torch.float32, torch.float8_e4m3fn),
        (-2, torch.float32, torch.float8_e8m0fnu),
        (300, torch.int64, torch.uint8),
        (-1, torch.int8, torch.uint8),
        (0.5, torch.float32, torch.int32),
        (2, torch.int32, torch.bool),
        (1j, torch.complex64, torch.float32),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(store, name, value, source, target):
    store.save(name, {"t": torch.tensor([1, value]).to(source)})
    with pytest.raises(shardkeep.StateMismatchError, match="'t'"):
        store.load(name, {"t": torch.empty(2, dtype=target)}, cast=True)


def test_a_jagged_tensor_round_trips_as_a_value(store, name):
    rows = [torch.ones(1), torch.zeros(2)]
    store.save(name, {"t": torch.nested.nested_tensor(rows, layout=torch.jagged)})
    assert_same(list(store.read(name)["t"].unbind()), rows)
