"""No folder of the C++ includes a header from a layer above its own."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED = ["common/include/shardkeep", "common", "transport"]
# Lowest first. The server and the client never include each other.
STACKS = [
    SHARED + [f"server/{it}" for it in [
        "base", "access", "storage", "bucket", "format", "planner", "catalog", "jobs", "save",
        "load", "upkeep", "store", "cluster", "rpc",
    ]] + ["server"],
    SHARED + [f"client/{it}" for it in ["include/shardkeep", "rpc", "save", "load"]] + ["client"] + [
        f"client/{it}" for it in ["formats", "operations", "cli", "python/binding"]
    ],
]  # fmt: skip


def test_each_folder_includes_only_those_below_it():
    sources = [
        path
        for top in ("common", "transport", "server", "client")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".h", ".cc") and not path.stem.endswith("_test")
    ]
    upward = []
    for path in sources:
        folder = str(path.parent.relative_to(ROOT))
        stack = next(it for it in STACKS if folder in it)
        allowed = stack[: stack.index(folder) + 1]
        included = re.findall(
            r'#include "((?:common|transport|server|client).*)/', path.read_text()
        )
        upward += [
            f"{path.relative_to(ROOT)} includes {it}/" for it in included if it not in allowed
        ]
    assert sources
    assert upward == []
