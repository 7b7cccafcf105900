"""What the tests of the tensor methods share."""

import ctypes
from types import SimpleNamespace

import mooncake.store as module
import torch

HEADER = 304
NEWER_DTYPES = ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"]
DTYPES = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [getattr(torch, name) for name in NEWER_DTYPES if hasattr(torch, name)]


def numbered(*shape, dtype=torch.float32, first=0):
    return (torch.arange(torch.Size(shape).numel()) + first).view(shape).to(dtype)


def elements(tensor):
    tensor = tensor.detach().resolve_neg().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def shown(value):
    """A tensor, or a list with tensors, as data that can be compared."""
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), elements(value)]
    return [shown(item) for item in value] if isinstance(value, list) else value


def showing(call):
    return lambda *args, **kwargs: shown(call(*args, **kwargs))


def encoded(tensor):
    return module._serialize_tensor(tensor)[0] + elements(tensor)


def axis(kind, rank, size, **others):
    made = module.ParallelAxis()
    for name, value in {"kind": kind, "rank": rank, "size": size, **others}.items():
        setattr(made, name, value)
    return made


def tp(rank, size, dim):
    return axis("tp", rank, size, split_dim=dim)


def along(*axes):
    made = module.TensorParallelism()
    made.axes = list(axes)
    return made


def target(mode, *axes):
    made = module.ReadTarget()
    made.mode, made.parallelism = mode, along(*axes) if axes else None
    return made


def partition(rank, size, dim):
    return SimpleNamespace(rank=rank, size=size, split_dim=dim)


def modernize_torch():
    """Stands in for what Mooncake expects of torch, and Debian's is too old to have."""
    for name in NEWER_DTYPES:
        if not hasattr(torch, name):
            setattr(torch, name, object())
    torch.Tensor.nbytes = property(lambda tensor: tensor.numel() * tensor.element_size())
