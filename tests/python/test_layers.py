"""No layer includes or imports one above it."""

import ast
import graphlib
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
    SHARED + [f"client/{it}" for it in ["include/shardkeep", "rpc", "save", "load", "copy"]]
    + ["client"] + [f"client/formats{it}" for it in ["", "/import", "/export"]]
    + [f"client/{it}" for it in ["operations", "web", "cli", "python/binding"]],
]  # fmt: skip

PACKAGE = ROOT / "client/python/shardkeep"
PYTHON_LAYERS = [
    {"_core", "_errors", "_results", "admin"},
    {"_state", "_per_rank", "_values"},
    {"_calls"},
    {"_torch", "_numpy", "_jax", "_shards"},
    {"_dcp", "_pickles"},
    {"_formats", "_operations", "_store", "_handover"},
    {"_hf"},
    {
        "__init__",
        "_fsspec",
        "accelerate",
        "jax",
        "lightning",
        "megatron",
        "torchtitan",
        "transformers",
    },
]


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


def python_imports():
    """For each module of the package, those that it imports anywhere in its text."""
    trees = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }

    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module
                yield from (f"{node.module}.{alias.name}" for alias in node.names)

    own = {f"shardkeep.{name}": name for name in trees}
    return {name: {own[it] for it in imported(tree) if it in own} for name, tree in trees.items()}


def test_each_python_module_imports_only_those_below_it():
    layer = {name: i for i, names in enumerate(PYTHON_LAYERS) for name in names}
    imports = python_imports()
    upward = [
        f"{name} imports {other}"
        for name, others in imports.items()
        for other in others
        if layer[other.split(".")[0]] > layer[name.split(".")[0]]
    ]
    assert "_state.flatten" in imports["_calls.walk"]
    assert upward == []
    graphlib.TopologicalSorter(imports).prepare()  # Raises if there is a cycle.
