"""The KV cache store, with the interface of ``mooncake.store``.

Calls report failure with negative codes, and log the cause of each to the logger ``kvferry``.
Addresses are plain integers, and must stay valid until the call that was given them has ended.
"""

from kvferry._native import (
    AsyncGetContext,
    MooncakeHostMemAllocator,
    bind_to_numa_node,
    get_alloc_func_addr,
    get_free_func_addr,
)
from kvferry.store._config import ObjectDataType, ReplicateConfig, SoftPinAction
from kvferry.store._engram import EngramStore, EngramStoreConfig
from kvferry.store._handle import BufferHandle
from kvferry.store._mounts import MountStore
from kvferry.store._pool import BufferLease, BufferLeaseView, BufferPool
from kvferry.store._ranges import RangeStore
from kvferry.store._replicas import (
    Descriptor,
    DiskDescriptor,
    MemoryDescriptor,
    QueryTaskResponse,
    ReplicaDescriptor,
    ReplicaStatus,
    ReplicaStore,
    TaskStatus,
    TaskType,
)
from kvferry.store._tensors.axes import ParallelAxis, ReadTarget, TensorParallelism
from kvferry.store._tensors.codec import (
    _deserialize_tensor,
    _serialize_tensor,
    _tensor_metadata_size,
)
from kvferry.store._tensors.parallel import ParallelStore
from kvferry.store._tensors.tp import TpStore

__all__ = [
    "ACTIVATION",
    "COMPLETE",
    "FAILED",
    "GENERAL",
    "GRADIENT",
    "INITIALIZED",
    "KVCACHE",
    "METADATA",
    "OPTIMIZER_STATE",
    "PENDING",
    "PROCESSING",
    "REMOVED",
    "REPLICA_COPY",
    "REPLICA_MOVE",
    "SAMPLE",
    "SUCCESS",
    "TENSOR",
    "UNDEFINED",
    "UNKNOWN",
    "WEIGHT",
    "AsyncGetContext",
    "BufferHandle",
    "BufferLease",
    "BufferLeaseView",
    "BufferPool",
    "Descriptor",
    "DiskDescriptor",
    "EngramStore",
    "EngramStoreConfig",
    "MemoryDescriptor",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ParallelAxis",
    "QueryTaskResponse",
    "ReadTarget",
    "RegisteredBufferLease",
    "RegisteredBufferLeaseView",
    "RegisteredBufferPool",
    "ReplicaDescriptor",
    "ReplicaStatus",
    "ReplicateConfig",
    "SoftPinAction",
    "TaskStatus",
    "TaskType",
    "TensorParallelism",
    "_deserialize_tensor",
    "_serialize_tensor",
    "_tensor_metadata_size",
    "bind_to_numa_node",
    "get_alloc_func_addr",
    "get_free_func_addr",
]

RegisteredBufferLease = BufferLease
RegisteredBufferLeaseView = BufferLeaseView
RegisteredBufferPool = BufferPool

UNKNOWN = ObjectDataType.UNKNOWN
KVCACHE = ObjectDataType.KVCACHE
TENSOR = ObjectDataType.TENSOR
WEIGHT = ObjectDataType.WEIGHT
SAMPLE = ObjectDataType.SAMPLE
ACTIVATION = ObjectDataType.ACTIVATION
GRADIENT = ObjectDataType.GRADIENT
OPTIMIZER_STATE = ObjectDataType.OPTIMIZER_STATE
METADATA = ObjectDataType.METADATA
GENERAL = ObjectDataType.GENERAL
UNDEFINED = ReplicaStatus.UNDEFINED
INITIALIZED = ReplicaStatus.INITIALIZED
COMPLETE = ReplicaStatus.COMPLETE
REMOVED = ReplicaStatus.REMOVED
PENDING = TaskStatus.PENDING
PROCESSING = TaskStatus.PROCESSING
FAILED = TaskStatus.FAILED
SUCCESS = TaskStatus.SUCCESS
REPLICA_COPY = TaskType.REPLICA_COPY
REPLICA_MOVE = TaskType.REPLICA_MOVE


class MooncakeDistributedStore(MountStore, ParallelStore, RangeStore, ReplicaStore, TpStore):
    """A client of a store, which may also lend memory to it.

    Threads may share it. Calls release the GIL while they wait, and Ctrl-C stops them. Dropping
    the last reference to it, and to its async contexts, does what `close` does.
    """
