"""The KV cache store, with the interface of ``mooncake.store``.

Calls report failure with negative codes, and log the cause of each to the logger ``kvferry``.
Addresses are plain integers, and must stay valid until the call that was given them has ended.
"""

from kvferry._native import (
    AsyncGetContext,
    MooncakeHostMemAllocator,
    bind_to_numa_node,
)
from kvferry.store._handle import BufferHandle
from kvferry.store._replicas import ReplicaDescriptor, ReplicaStore
from kvferry.store._settings import ObjectDataType, ReplicateConfig, SoftPinAction

__all__ = [
    "AsyncGetContext",
    "BufferHandle",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicaDescriptor",
    "ReplicateConfig",
    "SoftPinAction",
    "bind_to_numa_node",
]


class MooncakeDistributedStore(ReplicaStore):
    """A client of a store, which may also lend memory to it.

    Threads may share it. Calls release the GIL while they wait, and Ctrl-C stops them. Dropping
    the last reference to it, and to its async contexts, does what `close` does.
    """
