"""Converts dtypes at load. Rounding between floating-point types is the only loss allowed."""

import torch

from shardkeep._errors import cannot_cast

_COMMON_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def can_convert(source: torch.dtype, target: torch.dtype) -> bool:
    if source.is_complex and not target.is_complex:
        return False
    return _is_number(source) and _is_number(target)


def _is_number(dtype: torch.dtype) -> bool:
    """False for the packed and sub-byte types, which PyTorch stores but cannot convert."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("int", "uint")):
        return name.endswith(("8", "16", "32", "64"))
    return not name.startswith(("bits", "q", "float4"))


def convert(key: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts a CPU tensor, or raises if an element is outside what `dtype` can hold."""
    if tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        lost = _overflows(tensor, dtype)
        if dtype.itemsize == 1:  # Most of the float8 types have no infinity, and one has no sign.
            before, after = tensor.double(), result.double()
            changed = (before.isinf() & (after != before)) | (before * after < 0)
            lost = changed if lost is None else lost | changed
    else:  # The first test misses a wrapped sign, and the second the low bits of large integers.
        lost = (result.to(tensor.dtype) != tensor) | (result.double() != tensor.double())
    if lost is not None and lost.any():
        raise cannot_cast(key, tensor.dtype, dtype, tensor[lost][0])
    return result


def _overflows(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    target = torch.finfo(dtype)
    if tensor.is_floating_point() and torch.finfo(tensor.dtype).max <= target.max:
        return None
    if not tensor.numel():
        return None
    if tensor.dtype in _COMMON_FLOATS and all(x.abs() <= target.max for x in tensor.aminmax()):
        return None  # The usual case, at a fraction of the cost.
    if tensor.is_complex():
        sizes = torch.view_as_real(tensor).double().abs().amax(-1)
    else:
        sizes = tensor.double().abs()
    # Some types saturate, so the result cannot tell. A quarter of eps is within half a last place.
    return sizes.isfinite() & (sizes > target.max * (1 + target.eps / 4))
