"""Draws the comparisons with DCP. Usage: python -m bench.chart build/bench.json OUT.svg"""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

BARS = {
    "Save 1 GiB, TCP": ("Save 1 GiB", "TCP against DCP's best"),
    "Load it cold, TCP": ("Load 1 GiB, cold", "TCP against DCP"),
    "Load it warm, TCP": ("Load 1 GiB, warm", "TCP against DCP"),
    "Load it warm, same host": ("Load 1 GiB, warm", "same host against DCP"),
    "Reshard, TCP": ("4 ranks of rows to 3 of columns", "TCP against DCP"),
    "Reshard, same host": ("4 ranks of rows to 3 of columns", "same host against DCP"),
    "Save 20,000 tensors": ("Save 20,000 x 8 KiB", "native against DCP"),
    "Load 20,000 tensors": ("Load 20,000 x 8 KiB", "native against DCP"),
    "Save with 98% frozen": ("Save with 98% frozen", "TCP against DCP"),
    "Plan 1,024 ranks, first save": ("Plan 1,024 x 1,000", "first save, with RPCs against DCP"),
}


def main(source: str, target: str) -> None:
    rows = json.loads(Path(source).read_text())["rows"]
    medians = {(row["work"], row["what"]): row["median"] for row in rows}
    ratios = [medians[key] for key in BARS.values()]
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(BARS), ratios)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios], padding=5)
    axes.set(
        xscale="log", xlim=(0.3, 2 * max(ratios)), xlabel="Times as fast as DCP on a local disk"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.invert_yaxis()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardkeep"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
