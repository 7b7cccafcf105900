"""Lending more memory after `setup`, and taking it back."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from typing import Any

from kvferry import _native
from kvferry.store._bytes import ByteStore

# Mooncake allocates multiples of this.
_SLAB = 16 << 20


class MountStore(ByteStore):
    """A mount is reached by all of the engine's transports, so `protocol` chooses nothing."""

    def mount_segment(
        self,
        path: str | bytes | os.PathLike[str],
        size: int,
        offset: int = 0,
        protocol: str = "tcp",
        location: str = "",
    ) -> dict[str, Any]:
        """Lends `size` bytes of a file, which nothing else may change until they are unmounted.

        Returns ``ret``, which is 0 or -1, and the ``segment_ids`` for `unmount_segment`.
        """
        if size == 0 and os.path.isfile(path):
            return {"ret": _native.unmount(self, [], True, 0), "segment_ids": []}
        return _result(_native.mount(self, size, (os.fsdecode(path), offset), ""))

    def unmount_segment(self, segment_ids: Sequence[str], grace_period_seconds: int = 0) -> int:
        """Undoes `mount_segment`. Returns 0, or -1 if any id is not one of its mounts.

        With a grace period it returns at once, and the objects go to other donors meanwhile.
        """
        return _native.unmount(self, segment_ids, True, grace_period_seconds)

    def allocate_and_mount_segment(
        self, size: int, protocol: str = "tcp", location: str = ""
    ) -> dict[str, Any]:
        """Lends new memory, on NUMA node N if `location` is ``cpu:N``.

        Returns what `mount_segment` does, and the ``allocated_size``: a multiple of 16 MiB.
        """
        size = operator.index(size)
        if size > 0:
            size += -size % _SLAB
        mount = _native.mount(self, size, None, location)
        return _result(mount) | {"allocated_size": size if mount else 0}

    def unmount_and_free_segment(
        self, segment_ids: Sequence[str], grace_period_seconds: int = 0
    ) -> int:
        """`unmount_segment` for what `allocate_and_mount_segment` has mounted."""
        return _native.unmount(self, segment_ids, False, grace_period_seconds)

    def unmount_local_disk_segment(self, grace_period_seconds: int = 0) -> int:
        """Hides the objects on this store's disk, and waits that long. Returns 0 or -1.

        Its memory stays lent, and the disk keeps its objects for the next store that uses it.
        """
        return _native.withdraw_disk(self, grace_period_seconds)


def _result(mount: str | None) -> dict[str, Any]:
    return {"ret": 0, "segment_ids": [mount]} if mount else {"ret": -1, "segment_ids": []}
