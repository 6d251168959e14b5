"""Runs test functions in JAX processes, which cannot import PyTorch.

JAX's threads would not survive the forks of other tests, so pytest's own process never imports it.
A test module imports it `if IN_JOB`.
"""

import contextlib
import functools
import importlib
import inspect
import os
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import shardkeep

IN_JOB = "SHARDKEEP_TEST_JAX_JOB" in os.environ
ANSWER_SECONDS = 300


def on_cpus(devices):
    """The environment for a JAX process."""
    return os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # Compiling takes most of the tests' time.
    }


class Job(contextlib.AbstractContextManager):
    """Real processes under `jax.distributed`, or one by itself. They start with the first call."""

    def __init__(self, processes, devices):
        self._size, self._devices = processes, devices
        self._pipes, self._processes = [], []

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.wait()
            pipe.close()
        self._pipes, self._processes = [], []

    def run(self, function, store, *arguments, **keywords):
        """Each process's result of `function`, which is given its own connection to `store`."""
        if not self._processes:
            self._start()
        where = Path(inspect.getfile(function))
        for pipe in self._pipes:
            pipe.send((where, function.__name__, store.address, arguments, keywords))
        results = {}
        while waiting := [it for it in self._pipes if it not in results]:
            try:
                answered = wait(waiting, ANSWER_SECONDS)
                assert answered, "the job does not answer"
                failure, results[answered[0]] = answered[0].recv()
                assert not failure, failure
            except BaseException:
                self.__exit__()  # The others may be waiting for the one that failed.
                raise
        return [results[it] for it in self._pipes]

    def _start(self):
        from seaweed import free_ports

        (port,) = free_ports("127.0.0.1", 1)
        environment = on_cpus(self._devices) | {"SHARDKEEP_TEST_JAX_JOB": "1"}
        for rank in range(self._size):
            ours, theirs = Pipe()
            numbers = map(str, [theirs.fileno(), rank, self._size, port])
            command = [sys.executable, __file__, *numbers]
            with theirs:
                process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
            self._pipes.append(ours)
            self._processes.append(process)


def in_job(test):
    """Has a test run in every process of the `job` fixture. Its first argument is `store`."""
    if IN_JOB:
        return test

    @functools.wraps(test)
    def send(job, store, **fixtures):
        job.run(test, store, **fixtures)

    signature = inspect.signature(test)
    job = inspect.Parameter("job", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    send.__signature__ = signature.replace(parameters=[job, *signature.parameters.values()])
    return send


def _join(rank, size, port):
    import jax
    from jaxlib import _jax

    # JAX has no option for where gloo listens.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = on_loopback
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def _serve(descriptor, rank, size, port):
    sys.modules["torch"] = None  # What Python does for a package that is not installed.
    warnings.simplefilter("error", shardkeep.CheckpointWarning)
    if size > 1:
        _join(rank, size, port)
    pipe = Connection(descriptor)
    while True:
        where, name, address, arguments, keywords = pipe.recv()
        try:
            sys.path.append(str(where.parent))
            function = getattr(importlib.import_module(where.stem), name)
            with shardkeep.connect(address, timeout=120) as store:
                result = function(store, *arguments, **keywords)
            pipe.send((None, result))
        except BaseException:
            pipe.send((f"process {rank}: {traceback.format_exc()}", None))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
