"""Batch gets for asyncio: one descriptor wakes a loop for all its gets, and no thread waits."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Sequence

from kvferry import _native


class _Gets:
    """The gets of one loop.

    Only the loop's reader refers to this for longer than a moment. So closing the loop drops the
    queue, whose destructor stops the gets that no task will ever wait for again.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queue = _native.GetQueue()
        self.waiters: dict[int, asyncio.Future[list[int]]] = {}
        loop.add_reader(self.queue.fileno(), self.deliver)

    def deliver(self) -> None:
        for token, results in self.queue.take():
            waiter = self.waiters.pop(token, None)
            if waiter is not None and not waiter.cancelled():
                waiter.set_result(results)


_gets_by_loop: weakref.WeakValueDictionary[int, _Gets] = weakref.WeakValueDictionary()


async def get_into(
    store: _native.Store, keys: Sequence[str | bytes], ptrs: Sequence[int], sizes: Sequence[int]
) -> list[int]:
    loop = asyncio.get_running_loop()
    if id(loop) not in _gets_by_loop:
        _gets_by_loop[id(loop)] = _Gets(loop)
    waiter: asyncio.Future[list[int]] = loop.create_future()
    token = _gets_by_loop[id(loop)].queue.start(store, keys, ptrs, sizes)
    try:
        _gets_by_loop[id(loop)].waiters[token] = waiter
        return await waiter
    except BaseException:
        # Not awaited, so that a second cancellation cannot cut it short.
        if id(loop) in _gets_by_loop:
            _gets_by_loop[id(loop)].waiters.pop(token, None)
            _gets_by_loop[id(loop)].queue.stop(token)
        raise
