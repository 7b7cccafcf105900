"""The store as the L2 of LMCache's multi-process server, loaded by its adapter type ``plugin``.

This is the only module of kvferry that imports LMCache.
"""

from __future__ import annotations

import itertools
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.key_codec import encode_storage_key
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from kvferry.store import MooncakeDistributedStore

__all__ = ["L2Adapter"]

_DEFAULTS = {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE"}
_SETTINGS = {
    *_DEFAULTS,
    "client_http_port",
    "device_name",
    "enable_client_http_server",
    "enable_ssd_offload",
    "global_segment_size",
    "local_buffer_size",
    "master_server_addr",
    "master_server_address",
    "protocol",
    "rdma_devices",
    "ssd_offload_path",
    "tenant_id",
}

# For each kind of task.
_THREADS = 8
_MAX_UNFINISHED = 1024

_logger = logging.getLogger("kvferry")
_Result = TypeVar("_Result")


class L2Adapter(L2AdapterInterface):
    """Moves chunks between LMCache's L1 memory and the store, with no copy in between.

    `params` are those of `MooncakeDistributedStore.setup`. Raises ValueError for one that is not,
    and RuntimeError if the store cannot be set up. After that, whatever fails is a miss.
    """

    def __init__(
        self, params: Mapping[str, Any], l1_memory_desc: L1MemoryDesc | None = None
    ) -> None:
        super().__init__()
        self._store = _open(params, l1_memory_desc)
        # Apart, so that stores which wait out an outage hold up no lookup.
        self._stores: _Tasks[L2StoreResult] = _Tasks("store")
        self._lookups: _Tasks[Bitmap] = _Tasks("lookup")
        self._loads: _Tasks[Bitmap] = _Tasks("load")

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def get_store_event_fd(self) -> int:
        return self._stores.event

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def store() -> L2StoreResult:
            addresses, sizes = _buffers(objects)
            codes = self._store.batch_put_from(_names(keys), addresses, sizes)
            return L2StoreResult(not any(codes), sum(sizes))

        return self._stores.submit(store, failed=L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.take_all()

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.event

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: object) -> int:
        """The lock is the lease that a lookup takes."""

        def look_up() -> Bitmap:
            return _bitmap([found == 1 for found in self._store.batch_is_exist(_names(keys))])

        return self._lookups.submit(look_up, failed=Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """A lease is shared with other readers, and ends by itself."""

    def get_load_event_fd(self) -> int:
        return self._loads.event

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def load() -> Bitmap:
            addresses, sizes = _buffers(objects)
            lengths = self._store.batch_get_into(_names(keys), addresses, sizes)
            # A key does not name the data type, so a shorter value is another layout's.
            return _bitmap([length == size for length, size in zip(lengths, sizes, strict=True)])

        return self._loads.submit(load, failed=Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.take(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        # Forced, since a lease outlasts the lock that it stands for.
        self._store.batch_remove(_names(keys), force=True)

    def register_listener(self, listener: object) -> None:
        """Refuses LMCache's own eviction, which cannot know what the shared store holds."""
        raise ValueError(
            "kvferry's master evicts and keeps quotas: take `eviction` out of the adapter's JSON"
        )

    def report_status(self) -> dict[str, object]:
        return {"type": "kvferry", "is_healthy": self._store.health_check() == 0}

    def close(self) -> None:
        """Once this returns, nothing touches L1 memory."""
        kinds = (self._stores, self._lookups, self._loads)
        for tasks in kinds:
            tasks.drop_waiting()
        self._store.close()
        for tasks in kinds:
            tasks.close()


class _Tasks(Generic[_Result]):
    """Runs one kind of task on threads, and signals `event` as each one ends."""

    def __init__(self, kind: str) -> None:
        self.event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._kind = kind
        self._threads = ThreadPoolExecutor(_THREADS, f"kvferry-{kind}")
        self._room = threading.Semaphore(_MAX_UNFINISHED)
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._results: dict[int, _Result] = {}

    def submit(self, work: Callable[[], _Result], failed: _Result) -> int:
        with self._lock:
            task = next(self._ids)
        if self._room.acquire(blocking=False):
            self._threads.submit(self._run, task, work, failed)
        else:
            _logger.warning("a %s fails: %d others are unfinished", self._kind, _MAX_UNFINISHED)
            self._finish(task, failed)
        return task

    def take(self, task: int) -> _Result | None:
        with self._lock:
            return self._results.pop(task, None)

    def take_all(self) -> dict[int, _Result]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def drop_waiting(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._threads.shutdown()
        if self.event >= 0:
            os.close(self.event)
            self.event = -1

    def _run(self, task: int, work: Callable[[], _Result], failed: _Result) -> None:
        try:
            result = work()
        except Exception:
            # LMCache would wait for good for a task with no result.
            _logger.exception("a %s fails", self._kind)
            result = failed
        self._room.release()
        self._finish(task, result)

    def _finish(self, task: int, result: _Result) -> None:
        with self._lock:
            self._results[task] = result
        os.eventfd_write(self.event, 1)


def _open(params: Mapping[str, Any], l1: L1MemoryDesc | None) -> MooncakeDistributedStore:
    if unknown := params.keys() - _SETTINGS:
        raise ValueError(f"adapter_params has {sorted(unknown)}; kvferry takes {sorted(_SETTINGS)}")
    store = MooncakeDistributedStore()
    if code := store.setup({**_DEFAULTS, **params}):
        raise RuntimeError(f"cannot set up kvferry's store ({code}); the log has the cause")
    if l1 is not None and (code := store.register_buffer(l1.ptr, l1.size)):
        store.close()
        raise RuntimeError(f"cannot register LMCache's L1 memory ({code}); the log has the cause")
    return store


def _names(keys: Sequence[ObjectKey]) -> list[str]:
    return [encode_storage_key(key) for key in keys]


def _buffers(objects: Sequence[MemoryObj]) -> tuple[list[int], list[int]]:
    return [it.data_ptr for it in objects], [it.get_size() for it in objects]


def _bitmap(bits: Sequence[bool]) -> Bitmap:
    bitmap = Bitmap(len(bits))
    bitmap.batched_set([index for index, bit in enumerate(bits) if bit])
    return bitmap
