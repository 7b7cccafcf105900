"""The calls on PyTorch tensors. Only the functions that need torch import it."""

from kvferry.store._tensors.axes import ParallelAxis, ReadTarget, TensorParallelism
from kvferry.store._tensors.codec import (
    _deserialize_tensor,
    _serialize_tensor,
    _tensor_metadata_size,
)
from kvferry.store._tensors.parallel import ParallelStore
from kvferry.store._tensors.tp import TpStore

__all__ = [
    "ParallelAxis",
    "ParallelStore",
    "ReadTarget",
    "TensorParallelism",
    "TpStore",
    "_deserialize_tensor",
    "_tensor_metadata_size",
    "_serialize_tensor",
]
