"""Moves elements between tensors and the C++ client.

The client reads and writes ordinary CPU tensors where they lie, whatever their strides. Any other
tensor goes through a `Copier`, a few MiB at a time.
"""

import ctypes
import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardkeep import _core
from shardkeep._errors import FailedPreconditionError, invalid
from shardkeep._torch.casts import convert
from shardkeep._torch.layouts import PLAIN_TENSORS


@functools.cache
def dtype_number(dtype: torch.dtype) -> int:
    return _core.dtype_number(str(dtype).removeprefix("torch."))


@functools.cache
def torch_dtype(number: int) -> torch.dtype:
    name = _core.dtype_name(number)
    if not hasattr(torch, name):
        raise FailedPreconditionError(
            f"the dtype {name} needs a later PyTorch than {torch.__version__}"
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


# The numbers of the common dtypes. A tensor of one of these is neither quantized nor conjugated.
ORDINARY_DTYPES = {
    dtype: dtype_number(dtype)
    for dtype in (
        *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
        *(torch.float8_e4m3fn, torch.float8_e5m2),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    )
}


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a subclass decides what the tensor's elements are, so that only `copy_` can tell."""
    cls = type(tensor)
    return (
        cls not in PLAIN_TENSORS and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def ordinary_address(node: Any) -> int:
    """The address of a non-empty, contiguous CPU tensor with nothing unusual about it, or else 0.

    A state may have tens of thousands of these, so saves and loads take a short cut for them.
    """
    if type(node) not in PLAIN_TENSORS or hasattr(node, "global_shape"):
        return 0
    try:
        if node.dtype not in ORDINARY_DTYPES or not node.is_cpu or node.is_nested:
            return 0
        room_bytes = node.untyped_storage().nbytes()
        if offset := node.storage_offset():
            room_bytes -= offset * node.itemsize
        if not 0 < node.nbytes <= room_bytes or not node.is_contiguous() or node.is_neg():
            return 0
        address: int = node.data_ptr()
        return address
    except RuntimeError:  # It is sparse. Asking for its layout first would slow all the others.
        return 0


def address_of(key: str, tensor: torch.Tensor) -> int | None:
    """Where the client finds a non-empty tensor's elements, or None if it needs a `Copier`."""
    address = tensor.data_ptr()
    # FSDP frees a parameter by shrinking its storage, and leaves the tensor's shape as it was.
    if not address or _end_bytes(tensor) > tensor.untyped_storage().nbytes():
        why = "it is on the meta device" if tensor.is_meta else "its storage has been freed"
        raise invalid(key, f"has no data: {why}")
    return address if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg() else None


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A dense, plain copy."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(on_cpu(it).view(-1).view(torch.uint8) for it in (a, b)))


def _end_bytes(tensor: torch.Tensor) -> int:
    """Where a non-empty tensor's last element ends in its storage."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return (int(tensor.storage_offset()) + span) * tensor.itemsize


class SideStreams:
    """The CUDA streams of one call. Each starts after the work already queued by the caller.

    Other accelerators get no stream of their own. They are waited for instead.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._other_devices: set[torch.device] = set()

    def __bool__(self) -> bool:
        return bool(self._streams)

    def stream_for(self, tensor: torch.Tensor) -> torch.cuda.Stream | None:
        if tensor.is_cuda and tensor.device not in self._streams:
            self._streams[tensor.device] = torch.cuda.Stream(tensor.device)
        elif not (tensor.is_cuda or tensor.is_cpu):
            self._other_devices.add(tensor.device)
        return self._streams.get(tensor.device)

    def follow_caller(self) -> None:
        """Call this in the caller's thread, after the last operation on the tensors."""
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))
        self._wait_for_others()

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()
        self._wait_for_others()

    def _wait_for_others(self) -> None:
        accelerator = torch.accelerator.current_accelerator() if self._other_devices else None
        for device in self._other_devices:
            if accelerator and device.type == accelerator.type:
                torch.accelerator.synchronize(device)


class Copier:
    """Copies regions of a tensor that is on an accelerator, lazily conjugated or of another dtype.

    The client calls `fetch` and `deliver` from each of its transfer threads, so one thread's copy
    overlaps the others' traffic. PyTorch's caching allocator recycles the pinned buffers.
    """

    def __init__(
        self, key: str, tensor: torch.Tensor, stored_dtype: torch.dtype, streams: SideStreams
    ) -> None:
        self._key = key
        self._tensor = tensor.detach()
        self._stored_dtype = stored_dtype
        self._stream = streams.stream_for(tensor)
        self._caller = threading.get_ident()

    def fetch(self, offsets: list[int], sizes: list[int], address: int) -> None:
        buffer = self._buffer(sizes)
        with self._on_stream():
            buffer.copy_(self._region(offsets, sizes))
        ctypes.memmove(address, buffer.data_ptr(), buffer.nbytes)

    def deliver(self, offsets: list[int], sizes: list[int], address: int) -> None:
        buffer = self._buffer(sizes)
        ctypes.memmove(buffer.data_ptr(), address, buffer.nbytes)
        with self._on_stream(), torch.inference_mode():
            self._region(offsets, sizes).copy_(convert(self._key, buffer, self._tensor.dtype))

    def stage(self, buffer: torch.Tensor) -> None:
        """Starts copying the whole tensor to the front of a byte buffer."""
        tensor = self._tensor
        slot = buffer[: tensor.numel() * tensor.itemsize].view(tensor.dtype).view(tensor.shape)
        # PyTorch may resolve a lazy conjugate on the CPU, and would not wait for the bytes first.
        non_blocking = self._stream is not None and not (tensor.is_conj() or tensor.is_neg())
        # An earlier save may have made the buffer in inference mode.
        with self._on_stream(), torch.inference_mode():
            slot.copy_(tensor, non_blocking=non_blocking)

    def _buffer(self, sizes: list[int]) -> torch.Tensor:
        pinned = self._stream is not None
        return torch.empty(sizes, dtype=self._stored_dtype, device="cpu", pin_memory=pinned)

    def _region(self, offsets: list[int], sizes: list[int]) -> torch.Tensor:
        return self._tensor[tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))]

    def _on_stream(self) -> AbstractContextManager[object]:
        if self._stream is None:
            return nullcontext()
        if threading.get_ident() != self._caller:
            # A new thread starts on GPU 0, where returning to it would create a context.
            torch.cuda.set_device(self._stream.device)
        return torch.cuda.stream(self._stream)
