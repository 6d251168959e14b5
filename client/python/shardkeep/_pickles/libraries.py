"""Imports the libraries whose tensor subclasses are in a file or a checkpoint.

A training program has imported them already, but the `shardkeep` command's Python has not.
"""

import contextlib
import importlib
from typing import Any

# Importing these registers torchao's classes with PyTorch's restricted unpickler. The list is
# fixed: importing whatever module a stranger's file names could run anything that is installed.
_TORCHAO = ("torchao.quantization", "torchao.optim", "torchao.float8")


def import_for_pickle(pickled: bytes) -> None:
    if b"ctorchao." in pickled:
        _import_if_installed(*_TORCHAO)


def import_for_form(form: Any, allow_pickle: bool) -> None:
    """`form` is what `_torch.subclasses` stores of a tensor's class."""
    if not isinstance(form, dict):
        return
    module = str(form.get("class")).partition(":")[0]
    if module.startswith("torchao."):
        _import_if_installed(*_TORCHAO)
    if allow_pickle:
        _import_if_installed(module)
    for inner in form.get("inner", {}).values():
        import_for_form(inner, allow_pickle)


def _import_if_installed(*modules: str) -> None:
    for module in modules:
        with contextlib.suppress(ImportError):  # Whatever needs the class will name it.
            importlib.import_module(module)
