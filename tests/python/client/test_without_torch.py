"""The package imports PyTorch only for a state or a call that needs it."""

import subprocess
import sys

import pytest
import torch

import shardkeep

# What Python does for a package that is not installed.
HIDE = "sys.modules['torch'] = None"


@pytest.fixture
def program(server, run):
    def call(code, prelude=""):
        start = f"import sys; {prelude}\nimport shardkeep\n"
        start += f"store, run = shardkeep.connect({server.address!r}), {run!r}\n"
        done = subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return call


def test_plain_data_files_and_operations_never_import_it(store, run, program, tmp_path):
    store.save(f"{run}/weights", {"w": torch.ones(3), "step": 7})

    printed = program(f"""
class Counter:
    count = 0
    def state_dict(self): return {{"count": self.count}}
    def load_state_dict(self, state): self.count = state["count"]

old, new = Counter(), {{"counter": Counter(), "own": shardkeep.PerRank()}}
old.count = 5
store.save(run + "/a", {{"counter": old, "own": shardkeep.PerRank((1, 2))}}, files={{"f": b"x"}})
store.async_save(run + "/b", {{"seen": {{1, 2}}}}).result()
store.load(run + "/a", new)
store.export(run + "/weights", {str(tmp_path / "w.safetensors")!r}, keys="w")
print(new["counter"].count, new["own"].value, store.read(run + "/b"), store.read_files(run + "/a"))
print(store.read(run + "/weights", keys="step"), len(store.list(run)), "torch" in sys.modules)
""")

    assert printed == "5 (1, 2) {'seen': {1, 2}} {'f': b'x'}\n{'step': 7} 3 False\n"


def test_a_call_that_needs_it_imports_it(store, run, program):
    store.save(f"{run}/a", {"w": torch.ones(2), "dtype": torch.int8})

    printed = program("print(store.read(run + '/a'))")

    assert printed == "{'w': tensor([1., 1.]), 'dtype': torch.int8}\n"


@pytest.mark.parametrize(
    "call",
    [
        "store.read(run + '/a', keys='packed')",
        "store.read(run + '/a', keys='dtype')",
        "store.read(run + '/a', keys='sparse')",
        "store.export(run + '/a', OUT)",
    ],
)
def test_a_call_says_that_it_needs_it(store, run, program, tmp_path, call):
    state = {"w": torch.ones(2), "dtype": torch.int8, "sparse": torch.eye(2).to_sparse()}
    store.save(f"{run}/a", state | {"packed": torch.zeros(2, dtype=torch.uint8).view(torch.bits8)})

    printed = program(
        f"try: {call}\nexcept shardkeep.FailedPreconditionError as error: print(error)",
        prelude=f"{HIDE}; OUT = {str(tmp_path / 'out.pt')!r}",
    )

    assert printed.endswith("needs PyTorch, which is not installed\n")
    assert [info.name for info in store.list(run)] == [f"{run}/a"]


def test_without_it_tensors_are_numpy_arrays_and_objects_are_plain_pickles(store, run, program):
    store.save(f"{run}/a", {"w": torch.ones(2, dtype=torch.bfloat16)})

    printed = program(
        """
import warnings
w = store.read(run + "/a")["w"]
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    store.save(run + "/b", {"w": shardkeep.Shard(w + w, [2], [0]), "steps": range(3)})
print(type(w).__name__, w.dtype, w.tolist(), store.inspect(run + "/a")[0].type.dtype)
""",
        prelude=HIDE,
    )

    assert printed == "ndarray bfloat16 [1.0, 1.0] bfloat16\n"
    state = {"w": torch.zeros(2, dtype=torch.bfloat16), "steps": None}
    with pytest.raises(shardkeep.UnsafeValueError):
        store.load(f"{run}/b", state)
    store.load(f"{run}/b", state, allow_pickle=True)
    assert (state["w"].tolist(), state["steps"]) == ([2, 2], range(3))


def test_numpy_never_imports_it(program):
    printed = program("""
import numpy as np
store.save(run + "/a", {"w": shardkeep.Shard(np.ones(2), [2], [0]), "lr": np.float32(2)})
store.load(run + "/a", {"w": np.zeros(2)})
print(store.read(run + "/a"), "torch" in sys.modules)
""")

    assert printed == "{'w': array([1., 1.]), 'lr': np.float32(2.0)} False\n"
