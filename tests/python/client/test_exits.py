"""A process's exit status says whether its saves were made, however it ends."""

import subprocess
import sys

import pytest

CHILD = """
import multiprocessing, sys, shardkeep

def child(address, name, look):
    store = shardkeep.connect(address)
    future = store.async_save(name, {"step": 1})
    print("the child ran", end="")
    if look:
        future.exception()

if __name__ == "__main__":
    method, address, name = sys.argv[1:]
    multiprocessing.set_forkserver_preload(["shardkeep"])
    context = multiprocessing.get_context(method)
    for look in False, False, True:  # The name is free only the first time.
        process = context.Process(target=child, args=(address, name, look))
        process.start()
        process.join()
        print(":", process.exitcode, flush=True)
"""

DAEMONS = """
import sys, threading, time, torch, shardkeep

store, run = shardkeep.connect(sys.argv[1]), sys.argv[2]
plain = torch.ones(1 << 22)
store.save(f"{run}/a", {"w": plain})

def forever(call):
    while True:
        call()

for call in [
    lambda: store.latest(run),
    lambda: (store.latest(run), [plain[:9].clone() for _ in range(100_000)]),  # Mostly in PyTorch.
    lambda: store.load(f"{run}/a", {"w": plain}),
    lambda: store.save(f"{run}/b", {"w": plain}, overwrite=True),
    lambda: store.save(f"{run}/c", {}, rank=0, world_size=2, job_id=run),
]:
    threading.Thread(target=forever, args=[call], daemon=True).start()
time.sleep(0.5)
sys.exit(3)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_whose_background_save_failed_unseen_exits_with_1(server, name, tmp_path, method):
    (script := tmp_path / "job.py").write_text(CHILD)
    command = [sys.executable, script, method, server.address, name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == [f"the child ran: {code}" for code in (0, 1, 0)]
    assert done.stderr.count(f"{name!r} was not saved") == 1


SAVES_FOR_EVER = """
import itertools, sys, threading, time, shardkeep

def save():
    for step in itertools.count():
        store.async_save(f"{sys.argv[2]}/{step}", {"step": step})

store = shardkeep.connect(sys.argv[1])
threading.Thread(target=save, daemon=True).start()
time.sleep(0.5)
"""

FORKS = """
import os, sys, shardkeep

store = shardkeep.connect(sys.argv[1])
if os.fork() == 0:
    try:
        shardkeep.connect(sys.argv[1])
    except shardkeep.FailedPreconditionError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_daemon_thread_that_keeps_saving_does_not_keep_the_process_alive(server, store, run):
    command = [sys.executable, "-c", SAVES_FOR_EVER, server.address, run]
    subprocess.run(command, capture_output=True, check=True, timeout=60)
    steps = [it.step for it in store.list(run)]
    assert [] != steps == list(range(len(steps)))


def test_a_forked_child_of_a_connected_process_is_told_at_once_why_it_cannot_connect(server):
    command = [sys.executable, "-c", FORKS, server.address]
    assert "'spawn'" in subprocess.check_output(command, text=True, timeout=60)


def test_daemon_threads_in_calls_leave_the_exit_status_alone(server, store, run):
    command = [sys.executable, "-c", DAEMONS, server.address, run]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (3, "")
    # The other rank hears of it at once.
    assert not [it for it in store.status().operations if it.name == f"{run}/c"]
