"""Runs functions on the ranks of a real gloo process group.

Importing PyTorch costs seconds, so ranks are forked from a process that has done it, and then
serve one test after another. Each run gets a process group of its own.
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
)


def _serve(pipe):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    while True:
        try:
            function, args, rank, world_size, rendezvous = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{rendezvous}",
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=60),
            )
            dist.barrier()  # Nobody may leave while another rank is still connecting.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                reply = pickle.dumps((function(*args), None))
        except BaseException:
            reply = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(reply)
        pipe.recv_bytes()  # Every rank has finished.
        if dist.is_initialized():
            dist.destroy_process_group()


def in_threads(world_size, function):
    """Calls `function(rank=, world_size=, job_id=)` as each rank of a job with no process group.

    Returns the futures, all done.
    """
    job = {"world_size": world_size, "job_id": uuid.uuid4().hex}
    with ThreadPoolExecutor(world_size) as pool:
        return [pool.submit(function, rank=rank, **job) for rank in range(world_size)]


def save_as_ranks(store, name, states, **options):
    """Saves one state for each rank, and returns the futures."""
    return in_threads(
        len(states), lambda **who: store.save(name, states[who["rank"]], **options, **who)
    )


def load_as_ranks(store, name, states, **options):
    return in_threads(
        len(states), lambda **who: store.load(name, states[who["rank"]], **options, **who)
    )


def results(futures):
    return [future.result() for future in futures]


class Ranks:
    """A pool of rank processes."""

    def __init__(self):
        self._workers = []

    def run(self, world_size, function, *args, dying=(), seconds=120):
        """Calls a module-level `function(*args)` on every rank and returns the results in order.

        An exception on any rank fails the test, and so does the death of one not listed in `dying`.
        """
        while len(self._workers) < world_size:
            pipe, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, pipe))
        pipes = [pipe for _, pipe in self._workers[:world_size]]
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, pipe in enumerate(pipes):
                    pipe.send_bytes(pickle.dumps((function, args, rank, world_size, f"{folder}/s")))
                replies = self._collect(pipes, dying, time.monotonic() + seconds)
            except BaseException:
                self.close()
                raise
            if dying:
                self.close()
            else:
                for pipe in pipes:
                    pipe.send_bytes(b"")
        return replies

    @staticmethod
    def _collect(pipes, dying, deadline):
        replies = {}
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in replies]:
            ready = wait(waiting, timeout=max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                rank = pipes.index(pipe)
                try:
                    replies[rank], failure = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    replies[rank], failure = None, None if rank in dying else "it died"
                assert not failure, f"rank {rank} failed: {failure}"
        return [replies[rank] for rank in range(len(pipes))]

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []
