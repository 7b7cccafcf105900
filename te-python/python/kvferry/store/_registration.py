"""Registering memory for the length of a call."""

import contextlib
from collections.abc import Iterable, Iterator

from kvferry import _native


@contextlib.contextmanager
def registered(store: _native.Store, spans: Iterable[tuple[int, int]]) -> Iterator[None]:
    """Lets RDMA reach each address and length, which no other call may be using.

    What fails to register is logged, and travels by TCP.
    """
    with contextlib.ExitStack() as stack:
        for addr, size in spans:
            is_new = size and store._registered_bytes(addr) is None
            if is_new and store.register_buffer(addr, size) == 0:
                stack.callback(store.unregister_buffer, addr)
        yield
