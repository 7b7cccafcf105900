"""Between torch's tensors, and headers and memory."""

from __future__ import annotations

import ctypes
import os
from typing import TYPE_CHECKING

from kvferry.store._tensors.header import HEADER_SIZE, Header
from kvferry.store._tensors.refusal import Refusal

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def describe(tensor: Tensor) -> Header:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise Refusal(f"a {type(tensor).__name__} is not a torch.Tensor")
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or (tensor.numel() and not tensor.data_ptr()):
        raise Refusal("the tensor is not dense, or has no memory of its own")
    return Header(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def packed(tensor: Tensor) -> Tensor:
    """The tensor with its elements in order in host memory: itself, if they are."""
    return tensor.resolve_neg().contiguous().cpu()


def span(tensor: Tensor) -> tuple[int, int]:
    """The address and length of a contiguous tensor's elements."""
    return tensor.data_ptr(), tensor.numel() * tensor.element_size()


def memory(addr: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(addr)


def allocate(size: int) -> Tensor:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu")


def shaped(elements: Tensor, header: Header) -> Tensor:
    """A tensor of bytes as the tensor that `header` describes."""
    if not header.nbytes:
        return elements.new_empty(header.shape, dtype=_dtype(header))
    return elements.view(_dtype(header)).view(header.shape)


def _dtype(header: Header) -> torch.dtype:
    import torch

    if not hasattr(torch, header.dtype):
        raise Refusal(f"torch {torch.__version__} has no {header.dtype}")
    return getattr(torch, header.dtype)


def front_at(addr: int) -> bytes:
    """The bytes of a header at `addr`. The kernel copies them, so a bad address is no crash."""
    reader, writer = os.pipe()
    try:
        os.write(writer, memory(addr, HEADER_SIZE))
        return os.read(reader, HEADER_SIZE)
    except OSError:
        raise Refusal(f"{addr:#x} is not an address in this process's host memory") from None
    finally:
        os.close(reader)
        os.close(writer)


def header_at(addr: int, size: int) -> Header:
    """The header of the value that is the `size` bytes at `addr`."""
    return Header.decode(front_at(addr) if size >= HEADER_SIZE else b"", size)


def view_at(addr: int, header: Header) -> Tensor:
    """The tensor after the header at `addr`, which shares that memory."""
    import torch

    if not header.nbytes:
        return shaped(allocate(0), header)
    elements = memory(addr + HEADER_SIZE, header.nbytes)
    return shaped(torch.frombuffer(elements, dtype=torch.uint8), header)


def tensor_at(addr: int, size: int) -> Tensor:
    return view_at(addr, header_at(addr, size))


# Mooncake's `structured_object_store` calls these three by name.


def _tensor_metadata_size() -> int:
    """The length of the header before a stored tensor's elements."""
    return HEADER_SIZE


def _serialize_tensor(tensor: Tensor, /) -> tuple[bytes, int, int, Tensor]:
    """The header, the elements' address and length, and their owner. Raises ValueError."""
    try:
        header = describe(tensor)
    except Refusal as reason:
        raise ValueError(str(reason)) from None
    owner = packed(tensor)
    return header.encode(), *span(owner), owner


def _deserialize_tensor(value: bytes, /) -> Tensor:
    """A copy of the tensor in a stored value. Raises ValueError."""
    elements = memoryview(value)[HEADER_SIZE:]
    copy = allocate(len(elements))
    memoryview(memory(*span(copy))).cast("B")[:] = elements
    try:
        return shaped(copy, Header.decode(value[:HEADER_SIZE], len(value)))
    except Refusal as reason:
        raise ValueError(str(reason)) from None
