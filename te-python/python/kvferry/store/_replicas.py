"""Where the copies of an object lie."""

from __future__ import annotations

from collections.abc import Sequence

from kvferry.store._bytes import ByteStore, Key


class ReplicaStore(ByteStore):
    def get_replica_desc(self, key: Key) -> list[ReplicaDescriptor]:
        """The copies of the value; none on any failure."""
        return self.batch_get_replica_desc([key]).get(key, [])

    def batch_get_replica_desc(self, keys: Sequence[Key]) -> dict[Key, list[ReplicaDescriptor]]:
        """The copies of each value. Keys that have none, or that fail, are left out."""
        return {
            key: [ReplicaDescriptor(segment, size, on_disk) for segment in segments]
            for key, (size, segments, on_disk) in zip(keys, self._store.stat(keys), strict=True)
            if segments
        }


class ReplicaDescriptor:
    """One copy of an object: `size` bytes in the memory of `segment`, or on that donor's disk."""

    __slots__ = ("on_disk", "segment", "size")

    def __init__(self, segment: str, size: int, on_disk: bool = False) -> None:
        self.segment, self.size, self.on_disk = segment, size, on_disk

    def __repr__(self) -> str:
        return f"ReplicaDescriptor({self.segment!r}, {self.size}, on_disk={self.on_disk})"

    def is_memory_replica(self) -> bool:
        """Whether the copy is in its donor's memory."""
        return not self.on_disk

    def is_disk_replica(self) -> bool:
        """False: in Mooncake this means a file system that all clients share."""
        return False

    def is_local_disk_replica(self) -> bool:
        """Whether the copy is on its donor's disk."""
        return self.on_disk
