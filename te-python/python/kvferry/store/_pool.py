"""Registered memory for the calls that take addresses, lent a piece at a time."""

from __future__ import annotations

import bisect
import contextlib
import math
import threading
import time
import weakref
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from kvferry import _native
from kvferry.store._config import whole_number

if TYPE_CHECKING:
    from kvferry.store._bytes import ByteStore

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
# The collector may end a lease on the very thread that is about to wait, which no signal reaches.
_LONGEST_SLEEP = 1.0


class BufferPool:
    """Lends up to `max_bytes` at once: by default twice the store's `local_buffer_size`.

    Leases are cut from a block of `local_buffer_size` bytes, and from further blocks while that has
    no room. Each block starts at a multiple of `alignment`. The size classes have no effect.
    Threads may share the pool, and every refusal is a RuntimeError.
    """

    def __init__(
        self,
        store: ByteStore,
        max_bytes: int = 0,
        min_size_class: int = 64 << 10,
        max_size_class: int | None = None,
        alignment: int = 8 << 20,
        block_on_exhaustion: bool = True,
        default_timeout: float | None = None,
        max_regions: int | None = None,
        prewarm_size: int | None = None,
        prewarm_count: int = 0,
    ) -> None:
        native = getattr(store, "_get_pyclient_capsule", lambda: None)()
        if not isinstance(native, _native.Store):
            raise RuntimeError("the pool's store is not initialized; call its setup first")
        if not (block_bytes := native._staging_bytes()):
            raise RuntimeError("a pool needs a store with a local buffer; set local_buffer_size")
        if (
            whole_number(min_size_class) == 0
            or whole_number(alignment) < 8
            or alignment.bit_count() != 1
        ):
            raise RuntimeError("min_size_class must be positive, and alignment 8, 16, 32 or so on")
        self._store, self._block_bytes, self._alignment = native, block_bytes, alignment
        self._max_bytes = (
            max(max_bytes, block_bytes) if whole_number(max_bytes) else 2 * block_bytes
        )
        self._max_leases = math.inf if max_regions is None else whole_number(max_regions)
        self._waits, self._timeout = block_on_exhaustion, default_timeout

        self._changed = threading.Condition()
        self._blocks: list[_Block] = []
        self._leases = self._leased_bytes = 0
        # A destructor can run in the middle of any method, so it only adds to this.
        self._returned: deque[_Piece] = deque()
        self._is_closed = False
        if prewarm_size is not None:
            self.prewarm(prewarm_size, prewarm_count)

    def acquire(
        self, size: int, block: bool | None = None, timeout: float | None = None
    ) -> BufferLease:
        """Lends `size` bytes. With `block` it waits for room, for at most `timeout` seconds."""
        size = whole_number(size)
        block = self._waits if block is None else block
        timeout = self._timeout if timeout is None else timeout
        if timeout is not None and not timeout >= 0:
            raise RuntimeError(f"a timeout must be non-negative, not {timeout}")
        if size > self._max_bytes:
            raise RuntimeError(f"{size} bytes exceed the pool's capacity of {self._max_bytes}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._changed:
            while not self._has_room(size):
                if not block:
                    raise RuntimeError("the buffer pool is exhausted; release a lease")
                if (left := deadline - time.monotonic()) <= 0:
                    raise RuntimeError("timed out waiting for room in the buffer pool")
                self._changed.wait(min(left, _LONGEST_SLEEP))
            return BufferLease(self, self._take(size))

    buffer = acquire

    def prewarm(self, size: int, count: int) -> None:
        """Registers the pool's first block now, and not at the first lease."""
        with self._changed:
            if whole_number(size) and whole_number(count) and not self._is_closed:
                self._open()

    def close(self) -> None:
        """Frees the pool's memory. Every lease must have been released."""
        with self._changed:
            self._collect()
            if self._leases:
                raise RuntimeError(f"cannot close a pool with active leases; it has {self._leases}")
            self._is_closed, self._blocks = True, []
            self._changed.notify_all()

    def _has_room(self, size: int) -> bool:
        if self._is_closed:
            raise RuntimeError("the buffer pool is closed")
        self._collect()
        return self._leases < self._max_leases and self._leased_bytes + size <= self._max_bytes

    def _open(self) -> None:
        if not self._blocks:
            self._blocks.append(_Block(self._store, self._block_bytes, self._alignment))

    def _take(self, size: int) -> _Piece:
        self._open()
        while not (piece := next(filter(None, (it.take(size) for it in self._blocks)), None)):
            self._blocks.append(_Block(self._store, max(size, _HUGE_PAGE), self._alignment))
        self._leases += 1
        self._leased_bytes += size
        return piece

    def _give_back(self, piece: _Piece) -> None:
        with self._changed:
            self._returned.append(piece)
            self._changed.notify_all()

    def _collect(self) -> None:
        while self._returned:
            piece = self._returned.popleft()
            piece.block.give(piece)
            if piece.block.is_free() and piece.block is not self._blocks[0]:
                self._blocks.remove(piece.block)
            self._leases -= 1
            self._leased_bytes -= piece.size


class BufferLease:
    """A piece of a pool, until `release`, the end of a `with`, or the last reference to it."""

    def __init__(self, pool: BufferPool, piece: _Piece) -> None:
        self._pool, self._size = pool, piece.size
        # Empty once released. Of two threads that release it, one gets to pop.
        self._held = [piece]
        self._views: weakref.WeakSet[BufferLeaseView] = weakref.WeakSet()

    @property
    def ptr(self) -> int:
        """The address of the first byte."""
        if not self._held:
            raise RuntimeError("the buffer lease is closed")
        return self._held[0].addr

    @property
    def size(self) -> int:
        """The length in bytes."""
        return self._size

    @property
    def buffer(self) -> memoryview:
        """The bytes, writable. The lease cannot be released while this view or a slice exists."""
        if not self._held:
            raise BufferError("the buffer lease is closed")
        view = BufferLeaseView(self)
        self._views.add(view)
        return view.buffer

    def release(self) -> None:
        """Gives the memory back. A second call does nothing."""
        if self._views:
            raise RuntimeError("cannot release a lease that has exported views; release them first")
        self._end()

    def __enter__(self) -> BufferLease:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _end(self) -> None:
        with contextlib.suppress(IndexError):
            self._pool._give_back(self._held.pop())

    __del__ = _end


class BufferLeaseView(_native.Exporter):
    """What a lease's `buffer` is a view of. It keeps the lease."""

    def __init__(self, lease: BufferLease) -> None:
        # The piece keeps the memory even if the lease ends first, as it may in a garbage cycle.
        self._lease, self._piece = lease, lease._held[0]

    def ptr(self) -> int:
        return self._piece.addr

    def size(self) -> int:
        return self._piece.size

    @property
    def buffer(self) -> memoryview:
        return memoryview(self)


class _Piece(NamedTuple):
    block: _Block
    addr: int
    size: int


class _Block:
    """An allocation that is lent in pieces, each from the first gap that is long enough."""

    def __init__(self, store: _native.Store, size: int, alignment: int) -> None:
        self._memory = _native.Allocation(store, _footprint(size), alignment)
        self._whole = (self._memory.addr, self._memory.addr + _footprint(size))
        self._gaps = [self._whole]

    def is_free(self) -> bool:
        return self._gaps == [self._whole]

    def take(self, size: int) -> _Piece | None:
        for at, (start, end) in enumerate(self._gaps):
            if (cut := start + _footprint(size)) <= end:
                self._gaps[at : at + 1] = [(cut, end)] if cut < end else []
                return _Piece(self, start, size)
        return None

    def give(self, piece: _Piece) -> None:
        start, end = piece.addr, piece.addr + _footprint(piece.size)
        at = bisect.bisect(self._gaps, (start, end))
        if at < len(self._gaps) and self._gaps[at][0] == end:
            end = self._gaps.pop(at)[1]
        if at > 0 and self._gaps[at - 1][1] == start:
            at -= 1
            start = self._gaps.pop(at)[0]
        self._gaps.insert(at, (start, end))


def _footprint(size: int) -> int:
    return size + -size % _CACHE_LINE or _CACHE_LINE
