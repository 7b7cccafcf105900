"""Reads stored tensors into the memory in which they stay."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from kvferry.store._bytes import ByteStore, Ints, Keys
from kvferry.store._registration import registered
from kvferry.store._tensors import codec
from kvferry.store._tensors.header import HEADER_SIZE, Header
from kvferry.store._tensors.refusal import INVALID_PARAMS, Refusal, refusing

if TYPE_CHECKING:
    from torch import Tensor

# How often a get reads what upserts keep changing.
TRIES = 4
# Fewer bytes than this cost less to copy than to register.
_SHORT = 64 << 10


def fetch(
    store: ByteStore, keys: Keys, tp_size: int | None = None, tries: int = TRIES
) -> list[Tensor | None]:
    """Each key's tensor, in new memory. With a `tp_size`, a shard must be one of that many."""
    sizes = {at: size for at, size in enumerate(store._sizes(keys)) if size > 0}
    rooms = [codec.allocate(max(size - HEADER_SIZE, 0)) for size in sizes.values()]
    results = read(store, [keys[at] for at in sizes], rooms)

    tensors: list[Tensor | None] = [None] * len(keys)
    for at, room, (front, size) in zip(sizes, rooms, results, strict=True):
        if size == INVALID_PARAMS and tries > 1:
            (tensors[at],) = fetch(store, [keys[at]], tp_size, tries - 1)
        elif size > 0:
            with refusing(keys[at]):
                header = Header.decode(front[:size], size)
                _check_cut(header, tp_size)
                tensors[at] = codec.shaped(room[: header.nbytes], header)
    return tensors


def fetch_into(
    store: ByteStore, keys: Keys, addrs: Ints, sizes: Ints, tp_size: int | None = None
) -> list[Tensor | None]:
    """`fetch` into the caller's memory, headers included."""
    results = store.batch_get_into(keys, addrs, sizes)
    if not len(keys) == len(addrs) == len(sizes):
        # As in Mooncake, this one failure gives codes in the place of tensors.
        return cast("list[Tensor | None]", results)
    tensors: list[Tensor | None] = [None] * len(keys)
    for at, size in enumerate(results):
        if size > 0:
            with refusing(keys[at]):
                header = codec.header_at(addrs[at], size)
                _check_cut(header, tp_size)
                tensors[at] = codec.view_at(addrs[at], header)
    return tensors


def read(store: ByteStore, keys: Keys, rooms: Sequence[Tensor]) -> list[tuple[bytes, int]]:
    """Fills contiguous tensors. Gives each value's header, and its length or a code."""
    spans = [codec.span(room) for room in rooms]
    copied = [size if size < _SHORT else 0 for _, size in spans]
    direct = [(addr, size - its) for (addr, size), its in zip(spans, copied, strict=True)]
    with (
        _scratch(store, [HEADER_SIZE + size for size in copied]) as fronts,
        registered(store, direct),
    ):
        addrs = [[front, addr] for front, (addr, _) in zip(fronts, direct, strict=True)]
        sizes = [[HEADER_SIZE + its, size] for its, (_, size) in zip(copied, direct, strict=True)]
        results = store.batch_get_into_multi_buffers(keys, addrs, sizes)
        for (front, addr), size in zip(addrs, copied, strict=True):
            ctypes.memmove(addr, front + HEADER_SIZE, size)
        return list(zip((ctypes.string_at(it, HEADER_SIZE) for it in fronts), results, strict=True))


def peek(store: ByteStore, keys: Keys, size: int) -> list[bytes | None]:
    """The first `size` bytes of each key's value."""
    with _scratch(store, [size] * len(keys)) as fronts:
        results = store._get_ranges(keys, [(front, size, 0) for front in fronts])
        return [
            ctypes.string_at(front, size) if result == size else None
            for front, result in zip(fronts, results, strict=True)
        ]


def _check_cut(header: Header, tp_size: int | None) -> None:
    if header.tp and tp_size not in (None, header.tp.size):
        raise Refusal(f"it is one of {header.tp.size} shards, not of {tp_size}")


@contextlib.contextmanager
def _scratch(store: ByteStore, sizes: list[int]) -> Iterator[list[int]]:
    """The addresses of buffers of these sizes, in one registered block."""
    block = ctypes.create_string_buffer(sum(sizes))
    addr = ctypes.addressof(block)
    with registered(store, [(addr, len(block))]):
        yield list(itertools.accumulate(sizes, initial=addr))[:-1]
