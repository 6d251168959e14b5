"""Saves and loads of one process's state, by Shardkeep and by DCP, ready to be interleaved."""

import shutil
from pathlib import Path

import torch.distributed.checkpoint as dcp
from bench.harness import Sample, Server, State, clear, drop_cache, refresh, timed

import shardkeep


class Ours:
    def __init__(self, server: Server, state: State, store: shardkeep.Store | None = None) -> None:
        self.server, self.state = server, state
        self.store = store or shardkeep.connect(server.address)

    def save(self, *, compress: bool = False) -> Sample:
        clear(self.store, "run")
        refresh(self.state)
        return timed(lambda: self.store.save("run/1", self.state, compress=compress), self.server)

    def load(self) -> Sample:
        return timed(lambda: self.store.load("run/1", self.state), self.server)

    def load_cold(self) -> Sample:
        """Of a new checkpoint, since the server remembers what has been read."""
        self.save()
        drop_cache(self.server.folder)
        return self.load()

    def stall(self) -> Sample:
        """How long `async_save` keeps its caller."""
        clear(self.store, "run")
        sample = timed(lambda: self.store.async_save("run/1", self.state))
        self.store.wait()
        return sample

    def drop_in_save(self) -> Sample:
        clear(self.store, "run")
        refresh(self.state)
        writer = shardkeep.Writer("run/1", server=self.server.address)
        return timed(lambda: dcp.save(self.state, storage_writer=writer), self.server)

    def drop_in_load(self) -> Sample:
        reader = shardkeep.Reader("run/1", server=self.server.address)
        return timed(lambda: dcp.load(self.state, storage_reader=reader), self.server)


class Dcp:
    """DCP on the local disk. It syncs its files by default."""

    def __init__(
        self, folder: Path, state: State, threads: int = 1, changing: State | None = None
    ) -> None:
        self.changing = changing or state
        self.folder, self.state, self.threads = folder, state, threads

    def save(self) -> Sample:
        shutil.rmtree(self.folder, ignore_errors=True)
        refresh(self.changing)
        writer = dcp.FileSystemWriter(self.folder, thread_count=self.threads)
        return timed(lambda: dcp.save(self.state, storage_writer=writer))

    def load(self) -> Sample:
        return timed(lambda: dcp.load(self.state, checkpoint_id=self.folder))

    def load_cold(self) -> Sample:
        self.save()
        drop_cache(self.folder)
        return self.load()

    def stall(self) -> Sample:
        shutil.rmtree(self.folder, ignore_errors=True)
        futures = []
        sample = timed(
            lambda: futures.append(dcp.async_save(self.state, checkpoint_id=self.folder))
        )
        futures[0].result()
        return sample
