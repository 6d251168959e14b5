"""The path through pinned buffers and a side stream. These need a GPU."""

import pytest
import torch

from compare import assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def still_being_computed(values):
    """A CUDA tensor that holds `values` only once the current stream has caught up."""
    source, result = values.cuda(), torch.zeros_like(values, device="cuda")
    torch.cuda._sleep(500_000_000)
    return result.copy_(source)


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_a_save_follows_the_work_queued_on_the_current_stream(store, name, call):
    values = torch.randn(3000, 1000)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = still_being_computed(values)
        getattr(store, call)(name, {"dense": tensor, "strided": tensor.t()[1::2]})
        tensor.zero_()
    store.wait()
    assert_same(store.read(name), {"dense": values, "strided": values.t()[1::2]})


def test_a_load_follows_the_work_queued_on_the_current_stream(store, name):
    values = torch.randn(3000, 1000)
    store.save(name, {"same": values, "cast": values})
    state = {
        "same": still_being_computed(torch.ones(1000, 3000)).t(),
        "cast": still_being_computed(torch.ones(3000, 1000).half()),
    }
    store.load(name, state, cast=True)
    assert_same(state, {"same": values, "cast": values.half()})
