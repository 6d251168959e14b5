"""Strict comparison of nested states."""

import numpy as np
import torch


def raw_bytes(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.is_conj() or tensor.is_neg():
        tensor = dense.copy_(tensor.detach())
    as_bytes = {1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, tensor.dtype)
    flat = (
        tensor.detach().cpu().view(as_bytes).flatten().clone(memory_format=torch.contiguous_format)
    )
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def assert_same(actual, expected, where="state"):
    """Requires equal types and order throughout, and tensors that are equal bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), where
        if hasattr(expected, "__tensor_flatten__"):
            assert type(actual) is type(expected), f"{where}: a {type(actual).__name__}"
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
            for name in expected.__tensor_flatten__()[0]:
                if isinstance(inner := getattr(expected, name), torch.Tensor):
                    assert_same(getattr(actual, name), inner, f"{where}.{name}")
            return
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert raw_bytes(actual) == raw_bytes(expected), f"{where}: {actual} != {expected}"
        return
    assert type(actual) is type(expected), f"{where}: {actual!r} != {expected!r}"
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        same = actual.tobytes() == expected.tobytes() or (
            expected.dtype.hasobject and actual.tolist() == expected.tolist()
        )
        assert same, f"{where}: {actual} != {expected}"
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"the keys of {where}")
        for name in expected:
            assert_same(actual[name], expected[name], f"{where}[{name!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {actual!r} != {expected!r}"
        for i, item in enumerate(expected):
            assert_same(actual[i], item, f"{where}[{i}]")
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected), where
    else:
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"
