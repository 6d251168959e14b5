"""Saves and loads with a SeaweedFS bucket, beside DCP's ways to S3 and the bucket's own rate."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed.checkpoint as dcp
from bench.contenders import Ours
from bench.harness import (
    MIB,
    TCP_ONLY,
    Results,
    Row,
    Sample,
    Server,
    State,
    interleave,
    refresh,
    scratch,
    timed,
    weights,
)
from s3torchconnector import S3ClientConfig
from s3torchconnector._s3client import S3Client
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from tests.python.support.seaweed import MISSING, REGION, Prefix, Seaweed, environment, find_weed
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

# SeaweedFS frees space lazily, so each round keeps this much disk for each contender.
SIZE = 512 * MIB
OBJECT_SIZE = 32 * MIB


class OursOnBucket(contextlib.ExitStack):
    """Each call goes to a new server with an empty disk, so that no load finds a cache."""

    def __init__(self, folder: Path, prefix: Prefix, state: State) -> None:
        super().__init__()
        self.folder, self.prefix, self.state = folder, prefix, state

    def _afresh(self) -> Ours:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        server = Server(self.folder, TCP_ONLY, *self.prefix.flags(), "--lease-seconds", 1)
        return Ours(self.enter_context(server), self.state)

    def save(self) -> Sample:
        return self._afresh().save()

    def load(self) -> Sample:
        return self._afresh().load()


class DcpOnBucket:
    def __init__(
        self, prefix: Prefix, state: State, writer: Callable[[], Any], reader: Callable[[], Any]
    ) -> None:
        self.prefix, self.state, self.writer, self.reader = prefix, state, writer, reader

    def save(self) -> Sample:
        empty(self.prefix)
        refresh(self.state)
        writer = self.writer()
        return timed(lambda: dcp.save(self.state, storage_writer=writer))

    def load(self) -> Sample:
        reader = self.reader()
        return timed(lambda: dcp.load(self.state, storage_reader=reader))


def through_s3fs(prefix: Prefix, state: State) -> DcpOnBucket:
    options = {"endpoint_url": prefix.store.endpoint, "use_listings_cache": False}
    return DcpOnBucket(
        prefix,
        state,
        lambda: FsspecWriter(prefix.url, **options),
        lambda: FsspecReader(prefix.url, **options),
    )


def through_connector(prefix: Prefix, state: State, threads: int) -> DcpOnBucket:
    config = S3ClientConfig(force_path_style=True)
    client = S3Client(region=REGION, endpoint=prefix.store.endpoint, s3client_config=config)

    def pointed(storage: Any) -> Any:
        storage.fs._client = client  # Its writer and reader take no endpoint.
        return storage

    return DcpOnBucket(
        prefix,
        state,
        lambda: pointed(S3StorageWriter(REGION, prefix.url, thread_count=threads)),
        lambda: pointed(S3StorageReader(REGION, prefix.url)),
    )


class Raw:
    """Plain PUTs and GETs, eight at a time, with no checksum and into memory that is in use."""

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.objects = {
            str(i): bytearray(os.urandom(OBJECT_SIZE)) for i in range(SIZE // OBJECT_SIZE)
        }

    def _each(self, call: Callable[[str, bytearray], object]) -> Sample:
        with ThreadPoolExecutor(8) as pool:
            return timed(lambda: list(pool.map(call, self.objects, self.objects.values())))

    def save(self) -> Sample:
        empty(self.prefix)
        return self._each(self.prefix.put)

    def load(self) -> Sample:
        return self._each(self.prefix.get)


def empty(prefix: Prefix) -> None:
    for name in prefix.sizes():
        prefix.delete(name)


def verdicts(results: Results) -> Iterator[Row]:
    yield from results.rates(SIZE)
    yield results.speedup("Shardkeep", "s3fs", 2)
    connector = results.pick(min, "connector", "connector, 4 threads")
    to_connector = results.speedup("Shardkeep", connector)
    to_raw = results.speedup("Shardkeep", "raw bucket")
    # The bar is the connector's rate, or 0.8 of the bucket's if that is lower.
    if to_connector.median >= to_raw.median / 0.8:
        to_connector.at_least = 1
    else:
        to_raw.at_least = 0.8
    yield from (to_connector, to_raw)


def run(rounds: int) -> Iterator[Row]:
    if not find_weed():
        print(f"Skipped the bucket: it {MISSING}", file=sys.stderr)
        return
    state = weights(SIZE // (16 * MIB), (2048, 4096))
    with (
        mock.patch.dict(os.environ, environment(), clear=True),
        scratch() as folder,
        Seaweed(folder / "seaweed") as seaweed,
        OursOnBucket(folder / "server", seaweed.new_prefix(), state) as ours,
    ):
        contenders = {
            "Shardkeep": ours,
            "s3fs": through_s3fs(seaweed.new_prefix(), state),
            "connector": through_connector(seaweed.new_prefix(), state, 1),
            "connector, 4 threads": through_connector(seaweed.new_prefix(), state, 4),
            "raw bucket": Raw(seaweed.new_prefix()),
        }
        for work, verb in ("Save 512 MiB to a bucket", "save"), ("Load it, cache cold", "load"):
            calls = {name: getattr(it, verb) for name, it in contenders.items()}
            yield from verdicts(interleave(work, rounds, calls))
