"""Client processes that save, overwrite, copy, delete, load and collect at random.

Each job has a run of its own and does one thing at a time, so it knows what the run must hold.
"""

import contextlib
import itertools
import multiprocessing
import time
import traceback
from multiprocessing.connection import wait

import torch

import shardkeep

_CONTEXT = multiprocessing.get_context("forkserver")
_VERSIONS = itertools.count(1)


def state_of(version):
    """Some of it is shared with other versions, so packs are reused in part and get compacted."""

    def tensor(seed, size):
        return torch.rand(size, generator=torch.Generator().manual_seed(seed))

    return {
        "frozen": tensor(0, 50_000),
        "slow": tensor(version // 16, 550_000),
        "fast": tensor(version, 150_000),
        "version": version,
    }


def version_in(store, name):
    """None if there is no such checkpoint. One that is there must be exactly one version."""
    try:
        state = store.read(name)
    except shardkeep.NotFoundError:
        return None
    expected = state_of(state["version"])
    assert all(torch.equal(state[key], expected[key]) for key in ("frozen", "slow", "fast")), name
    return state["version"]


def _perform(store, member, verb, name, version, source):
    if verb == "save":
        state, compress = state_of(version), version % 3 == 0
        store.save(name, state, overwrite=True, step=version, compress=compress, **member)
    elif verb == "load":
        assert version_in(store, name) == version, name
    elif member["rank"] > 0:
        return
    elif verb == "copy":
        store.copy(source, name, overwrite=True)
    elif verb == "delete":
        store.delete(name)
    else:
        store.gc()


def _serve(pipe, address, member):
    torch.set_num_threads(1)
    store = None
    while store is None:
        with contextlib.suppress(shardkeep.UnavailableError):
            store = shardkeep.connect(address, timeout=120)
    try:
        while True:
            _perform(store, member, *pipe.recv())
            pipe.send(None)
    except EOFError:
        return
    except Exception:
        pipe.send(traceback.format_exc())


class Job:
    def __init__(self, address, run, ranks, random, tally):
        self.run = run
        # What has been acknowledged. None means absent.
        self.versions = {f"{run}/{leaf}": None for leaf in "abc"}
        self.awaited = []
        self._order = None
        self._random = random
        self._tally = tally
        self.processes, self._pipes = [], []
        for rank in range(ranks):
            pipe, theirs = _CONTEXT.Pipe()
            member = {"rank": rank, "world_size": ranks, "job_id": run}
            process = _CONTEXT.Process(target=_serve, args=(theirs, address, member), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(pipe)

    def begin(self):
        name, source = self._random.sample(sorted(self.versions), 2)
        verb = self._random.choice(["save"] * 4 + ["load", "load", "copy", "delete", "gc"])
        if self.versions[source if verb == "copy" else name] is None:
            verb = "save"
        after = {"save": next(_VERSIONS), "copy": self.versions[source], "delete": None}
        self._order = verb, name, after.get(verb, self.versions[name]), source
        self.awaited = list(self._pipes)
        for pipe in self._pipes:
            pipe.send(self._order)

    def hear(self, pipe):
        failure = pipe.recv()
        assert failure is None, f"{self._order}: {failure}"
        self.awaited.remove(pipe)
        if not self.awaited:
            verb, name, self.versions[name], _ = self._order
            self._tally[verb] += 1

    def possible(self, name):
        """What is under way may or may not have happened."""
        doubtful = self.awaited and self._order[1] == name
        return {self.versions[name], *([self._order[2]] if doubtful else [])}

    def kill(self):
        for process in self._random.sample(self.processes, len(self.processes)):
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()


def keep_busy(jobs, seconds):
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        for job in jobs:
            if not job.awaited:
                job.begin()
        _listen(jobs, left)


def finish(jobs):
    while any(job.awaited for job in jobs):
        assert _listen(jobs, 150), "the clients hang"


def _listen(jobs, seconds):
    owners = {pipe: job for job in jobs for pipe in job.awaited}
    ready = wait(owners, seconds)
    for pipe in ready:
        owners[pipe].hear(pipe)
    return ready
