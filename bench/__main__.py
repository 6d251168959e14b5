"""Runs the benchmarks, prints a table and writes JSON. docs/performance.md has the method."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import sys
import warnings
from pathlib import Path

import torch
from bench.harness import Row

SUITES = [
    "dense", "small", "reuse", "reshard", "planning", "scaling", "catalog", "links", "memory",
    "formats", "folders", "cluster", "bucket", "cold_bucket", "aging", "job", "trainer",
    "orbax", "publishing", "gateway", "device",
]  # fmt: skip


def verdict(row: Row) -> str:
    if row.at_least is not None:
        return f"at least {row.at_least:g}: {'met' if row.median >= row.at_least else 'missed'}"
    if row.at_most is not None:
        return f"at most {row.at_most:g}: {'met' if row.median <= row.at_most else 'missed'}"
    return ""


def show(row: Row) -> None:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    spread = f"{number(min(row.values))} to {number(max(row.values))}" if row.values[1:] else ""
    figure = f"{number(row.median)} {row.unit}"
    print(f"| {row.work:28} | {row.what:42} | {figure:15} | {spread:16} | {verdict(row):21} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    warnings.filterwarnings("ignore", "torch.distributed is disabled")

    sys.stdout.reconfigure(line_buffering=True)
    print("| Work | What | Median | Range | Target |\n|---|---|---|---|---|")
    rows = []
    for suite in arguments.suites or SUITES:
        for row in importlib.import_module(f"bench.{suite}").run(arguments.rounds):
            show(row)
            rows.append(dataclasses.asdict(row) | {"median": row.median})
    machine = {"cores": os.cpu_count(), "system": platform.platform(), "torch": torch.__version__}
    arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
