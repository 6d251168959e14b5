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


def test_a_load_has_ended_when_it_returns(store, name):
    saved = torch.rand(4096, 4096)
    store.save(name, {"w": saved})
    target = torch.zeros(4096, 4096, device="cuda").T
    store.load(name, {"w": target})
    assert torch.equal(target.cpu(), saved)


def test_an_object_gets_a_tensor_that_grew_on_its_own_device(store, name):
    class Queue:
        items = torch.empty(0, device="cuda")

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items = state["items"]

    store.save(name, {"items": torch.arange(3.0)})
    store.load(name, queue := Queue())
    assert queue.items.is_cuda and queue.items.tolist() == [0, 1, 2]
