"""Import, export and conversion. `_pickles` reads and makes pickles, and C++ does the rest."""

import contextlib
import errno
import importlib
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict, cast

from typing_extensions import Unpack

from shardkeep import _core
from shardkeep._calls.connection import DEFAULT_TIMEOUT, Connection
from shardkeep._calls.outgoing import Outgoing
from shardkeep._errors import Error, InvalidArgumentError, ResourceExhaustedError, first_few, warn
from shardkeep._pickles.files import AS_FILES
from shardkeep._pickles.source import Progress, Source, TwoPasses
from shardkeep._results import CheckpointInfo
from shardkeep._state.frameworks import import_torch
from shardkeep._state.keys import as_utf8

if TYPE_CHECKING:
    import torch

    from shardkeep._pickles.outline import Outline

Format: TypeAlias = Literal["safetensors", "hf", "torch", "dcp", "files"]
StrPath: TypeAlias = str | os.PathLike[str]


class ExportArguments(TypedDict, total=False):
    """What to export, and how to lay it out.

    Attributes:
        keys: Only the keys that these globs name, and those below them.
        strip_prefix: Removed from the keys that start with it.
        dtype: For floating-point tensors: bfloat16, float16, float32 or float64. Scaled or
            quantized weights, and their scales, are left as they are.
        max_shard_size: For hf, the most tensor bytes in a file, such as "5GB", the default.
        index: For hf, an index that says which file each key goes in.
        sharded: For hf, write DCP's per-rank files without consolidating.
        model_only: For hf, find the model, and leave out the optimizer and the like.
        drop_tied: For safetensors and hf, write only the first of tied tensors.
        force: Replace an earlier export.
    """

    keys: str | Iterable[str] | None
    strip_prefix: str
    dtype: "torch.dtype | str | None"
    max_shard_size: int | str | None
    index: StrPath | None
    sharded: bool
    model_only: bool
    drop_tied: bool
    force: bool


@dataclass(frozen=True)
class ImportReport:
    """What an import did. `notes` are also issued as warnings."""

    format: Format | Literal["npz"]
    checkpoint: CheckpointInfo
    notes: list[str]


@dataclass(frozen=True)
class ExportReport:
    """What an export wrote. `left_out` and `notes` are also issued as warnings.

    Attributes:
        checkpoint: RUN/NAME, never "latest".
        files: The names of the files written.
        bytes: Their total size.
        left_out: The keys that the format has no place for, each with the reason.
    """

    checkpoint: str
    format: Format
    files: list[str]
    bytes: int
    left_out: dict[str, str]
    notes: list[str]


def convert(
    src: StrPath,
    dst: StrPath,
    format: Format | None = None,
    *,
    allow_pickle: bool = False,
    **arguments: Unpack[ExportArguments],
) -> ExportReport:
    """Converts files from one format to another, with no server to set up.

    It is `Store.import_` and then `Store.export`, through a temporary store beside `dst`. So that
    disk needs room for two copies, and memory for none.
    """
    found = survey(src, "files" if format == "files" else None)
    options = export_options(dst, format, **arguments)
    _core.Staging(dst, [], options).close()  # Refuses an earlier export now, not after the import.
    beside = Path(dst) if Path(dst).is_dir() else Path(dst).parent
    name = "converted/checkpoint"
    with (
        tempfile.TemporaryDirectory(prefix=".shardkeep-partial-", dir=beside) as scratch,
        contextlib.closing(Connection(Path(scratch), DEFAULT_TIMEOUT)) as connection,
    ):
        client = connection.client
        imported = import_(
            client, found, name, _core.SaveOptions(), "", allow_pickle, DEFAULT_TIMEOUT
        )
        report = export(client, name, dst, options, allow_pickle, DEFAULT_TIMEOUT)
    report.notes[:0] = imported.notes
    warn_about(report)
    return report


def warn_about(report: ImportReport | ExportReport) -> None:
    for note in report.notes:
        warn(note)
    if isinstance(report, ExportReport) and report.left_out:
        keys = [f"{key!r} ({reason})" for key, reason in report.left_out.items()]
        warn(f"format {report.format} has no place for {first_few(keys)}")


def survey(path: StrPath, format: Literal["files"] | None) -> _core.Survey:
    if format not in (None, "files"):
        raise InvalidArgumentError(
            f"an import recognises formats, and takes only 'files': {format!r}"
        )
    return _core.Survey(path, format == "files")


def import_(
    client: _core.Client,
    found: _core.Survey,
    name: str,
    options: _core.SaveOptions,
    add_prefix: str,
    allow_pickle: bool,
    timeout: float,
    progress: Progress | None = None,
) -> ImportReport:
    if not isinstance(add_prefix, str) or as_utf8(add_prefix) != add_prefix:
        raise InvalidArgumentError(f"add_prefix must be text, not {add_prefix!r}")
    passes = TwoPasses(found, progress)
    sources = []
    for model in found.models:
        if not model.is_left_to_python:
            continue
        if model.packing != "npz":
            import_torch(f"the format {found.format}")
        reserved = () if add_prefix or model.subfolder else found.attachments
        source = Source(model, Outgoing(client, timeout), allow_pickle, reserved, passes.on_checked)
        importlib.import_module(f"shardkeep._pickles.{model.packing}_import").describe(source)
        sources.append(source)

    states = [source.outgoing.state for source in sources]
    try:
        checkpoint, notes = _core.import_files(
            client, found, name, options, add_prefix, states, timeout, passes.on_saved
        )
    except InvalidArgumentError as error:
        if error.reason == "bad_tiling":
            path = found.models[0].path
            error.args = (f"{path}: {error}" + (f"; {AS_FILES}" if path.is_dir() else ""),)
        raise
    notes += [note for source in sources for note in dict.fromkeys(source.notes)]
    return ImportReport(cast(Format | Literal["npz"], found.format), checkpoint, notes)


def export_options(
    path: StrPath,
    format: Format | None,
    *,
    keys: str | Iterable[str] | None = None,
    strip_prefix: str = "",
    dtype: "torch.dtype | str | None" = None,
    max_shard_size: int | str | None = None,
    index: StrPath | None = None,
    sharded: bool = False,
    model_only: bool = False,
    drop_tied: bool = False,
    force: bool = False,
) -> _core.ExportOptions:
    return _core.ExportOptions(
        path=path,
        format=format,
        select=select_options(keys, strip_prefix, dtype),
        max_shard_size=None if max_shard_size is None else str(max_shard_size),
        index=index,
        sharded=sharded,
        model_only=model_only,
        drop_tied=drop_tied,
        force=force,
    )


def select_options(
    keys: str | Iterable[str] | None, strip_prefix: str, dtype: object
) -> _core.SelectOptions:
    """`dtype` is PyTorch's, NumPy's or a name."""
    name = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
    return _core.SelectOptions(glob_list(keys), strip_prefix, None if dtype is None else name)


def glob_list(keys: str | Iterable[str] | None) -> list[str]:
    """A `keys=` argument as C++ takes it, where no globs means every key."""
    globs = [keys] if isinstance(keys, str) else list(keys or ())
    if keys is not None and not globs:
        raise InvalidArgumentError("keys is empty; pass None for every key")
    return globs


def export(
    client: _core.Client,
    name: str,
    path: StrPath,
    options: _core.ExportOptions,
    allow_pickle: bool,
    timeout: float,
    progress: Progress | None = None,
) -> ExportReport:
    format = cast(Format, options.format)
    if done := _core.export_files(client, name, path, options, timeout, progress):
        name, files, size, left_out, notes = done
        return ExportReport(name, format, files, size, left_out, notes)

    import_torch(f"the format {format}")
    from shardkeep._pickles.outline import Outline

    with contextlib.closing(client.open(name, _core.Member(), True, timeout)) as checkpoint:
        outline = Outline(checkpoint, options, allow_pickle, timeout)
        try:
            files, size = _write_pickles(outline, Path(path), options, progress)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            kind = ResourceExhaustedError if full else Error
            raise kind(f"{path}: cannot write: {error.strerror}") from error
        name = checkpoint.info().name
    return ExportReport(name, format, files, size, outline.left_out, outline.notes)


def _write_pickles(
    outline: "Outline", path: Path, options: _core.ExportOptions, progress: Progress | None
) -> tuple[list[str], int]:
    if options.format == "torch":
        from shardkeep._pickles import torch_export as writer
    else:  # Only here, because DCP is slow to import.
        from shardkeep._pickles import dcp_export as writer  # type: ignore[no-redef]

    files = writer.file_names(outline, path)
    with contextlib.closing(_core.Staging(path, files, options)) as staging:
        writer.write(outline, {name: staging.path_of(name) for name in files}, progress)
        size = sum(staging.path_of(name).stat().st_size for name in files)
        staging.publish()
    return files, size
