"""Where the copies of an object lie, and clearing, copying and moving them."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Sequence

from kvferry import _native
from kvferry.store._bytes import ByteStore, Key, Keys

TaskId = tuple[int, int]


class _Numbered(enum.Enum):
    """Converts to its number without being equal to it, as Mooncake's do."""

    def __index__(self) -> int:
        return int(self.value)


class ReplicaStatus(_Numbered):
    """Only copies that are COMPLETE are ever described."""

    UNDEFINED = 0
    INITIALIZED = 1
    PROCESSING = 2
    COMPLETE = 3
    REMOVED = 4
    FAILED = 5


class TaskType(_Numbered):
    """What a task does."""

    REPLICA_COPY = 0
    REPLICA_MOVE = 1


class TaskStatus(_Numbered):
    """How far a task has come."""

    PENDING = 0
    PROCESSING = 1
    FAILED = 2
    SUCCESS = 3


@dataclasses.dataclass(slots=True)
class Descriptor:
    """Where a copy starts in the memory of an engine. Only a get can read it safely."""

    size: int = 0
    buffer_address: int = 0
    transport_endpoint: str = ""


@dataclasses.dataclass(slots=True)
class MemoryDescriptor:
    """A copy in memory."""

    buffer_descriptor: Descriptor


@dataclasses.dataclass(slots=True)
class DiskDescriptor:
    """A copy on a file system that all clients share, of which kvferry makes none."""

    file_path: str
    object_size: int


@dataclasses.dataclass(slots=True, eq=False)
class ReplicaDescriptor:
    """One copy of an object: `size` bytes in the memory of `segment`, or on that donor's disk."""

    segment: str
    size: int
    on_disk: bool = False
    _endpoint: str = dataclasses.field(default="", repr=False)
    _address: int = dataclasses.field(default=0, repr=False)

    @property
    def status(self) -> ReplicaStatus:
        """Always COMPLETE."""
        return ReplicaStatus.COMPLETE

    def is_memory_replica(self) -> bool:
        """Whether the copy is in its donor's memory."""
        return not self.on_disk

    def is_disk_replica(self) -> bool:
        """False: in Mooncake this means a file system that all clients share."""
        return False

    def is_local_disk_replica(self) -> bool:
        """Whether the copy is on its donor's disk."""
        return self.on_disk

    def get_memory_descriptor(self) -> MemoryDescriptor:
        """Raises RuntimeError unless `is_memory_replica`."""
        if self.on_disk:
            raise RuntimeError("the copy is not in memory")
        return MemoryDescriptor(Descriptor(self.size, self._address, self._endpoint))

    def get_disk_descriptor(self) -> DiskDescriptor:
        """Raises RuntimeError, as for any copy that is not `is_disk_replica`."""
        raise RuntimeError("the copy is not on a shared file system")


@dataclasses.dataclass(slots=True)
class QueryTaskResponse:
    """A task. `message` says why it failed. The master runs it, so no client is assigned."""

    id: TaskId = (0, 0)
    type: TaskType = TaskType.REPLICA_COPY
    status: TaskStatus = TaskStatus.PENDING
    created_at_ms_epoch: int = 0
    last_updated_at_ms_epoch: int = 0
    assigned_client: TaskId = (0, 0)
    message: str = ""


class ReplicaStore(ByteStore):
    def get_replica_desc(self, key: Key) -> list[ReplicaDescriptor]:
        """The copies of the value; none on any failure."""
        return self.batch_get_replica_desc([key]).get(key, [])

    def batch_get_replica_desc(self, keys: Keys) -> dict[Key, list[ReplicaDescriptor]]:
        """The copies of each value. Keys that have none, or that fail, are left out."""
        return {
            key: [
                ReplicaDescriptor(segment, size, address is None, endpoint, address or 0)
                for segment, endpoint, size, address in copies
            ]
            for key, copies in zip(keys, _native.describe_replicas(self, keys), strict=True)
            if copies
        }

    def batch_replica_clear(self, keys: Keys, segment_name: str = "") -> list[str]:
        """Drops the copies in that segment's memory, or all, of the objects that have no lease.

        Returns the keys that lost a copy.
        """
        if segment_name == "":
            codes = self.batch_remove(keys)
        else:
            codes = _native.clear_replicas(self, keys, segment_name)
        return [os.fsdecode(key) for key, code in zip(keys, codes, strict=True) if code == 0]

    def create_copy_task(self, key: Key, targets: Sequence[str]) -> tuple[TaskId, int]:
        """Starts to copy the value to the segments `targets`. Returns an id, and 0 or a code."""
        return _native.start_task(self, [key], targets, [])

    def create_move_task(self, key: Key, source: str, target: str) -> tuple[TaskId, int]:
        """Starts to move the value between two segments. Returns an id, and 0 or a code."""
        return _native.start_task(self, [key], [target], [source])

    def query_task(self, task_id: TaskId) -> tuple[QueryTaskResponse | None, int]:
        """The task and 0, or None and a code."""
        progress, code = _native.query_task(self, task_id)
        if code != 0:
            return None, code
        (high, low), (is_move, status, message, (created, updated)) = task_id, progress
        kind = TaskType.REPLICA_MOVE if is_move else TaskType.REPLICA_COPY
        task = QueryTaskResponse(
            (high, low), kind, TaskStatus(status), created, updated, message=message
        )
        return task, 0
