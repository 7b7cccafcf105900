"""Ranged gets and puts, and the pools whose memory they use."""

import ctypes
import gc
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry.store import (
    BufferPool,
    MooncakeHostMemAllocator,
    get_alloc_func_addr,
    get_free_func_addr,
)
from stores import PAGE, value_of
from support import TIMEOUT, Memory

BLOCK = 1 << 20


def test_each_range_has_its_own_result_and_touches_only_its_bytes(store):
    memory, draw = Memory(b"_" * 4096), random.Random(1)
    assert store.register_buffer(memory.addr, 4000) == 0
    dsts = list(range(0, 4096, 32))
    srcs = [PAGE - draw.randrange(100) for _ in dsts]
    sizes = [draw.randrange(33) for _ in dsts]
    expected, results = bytearray(memory.bytes), []
    for dst, src, size in zip(dsts, srcs, sizes, strict=True):
        fits = dst + size <= 4000 and src + size <= PAGE
        results.append(size if fits else -600)
        if fits:
            expected[dst : dst + size] = value_of("a")[src : src + size]

    lists = ([[numbers, [0]]] for numbers in (dsts, srcs, sizes))
    assert store.get_into_ranges([memory.addr], [["a", "missing"]], *lists) == [[results, [-704]]]
    assert memory.bytes == expected


def test_the_ranges_of_a_key_never_mix_two_values(cluster, store):
    stop = threading.Event()

    def rewrite(writer):
        while not stop.is_set():
            assert writer.upsert("k", bytes([random.randrange(256)]) * PAGE) == 0

    store.put("k", bytes(PAGE))
    pool = BufferPool(store)
    with ThreadPoolExecutor() as threads, pool.acquire(2) as first, pool.acquire(1) as second:
        writing = threads.submit(rewrite, cluster.open())
        try:
            for _ in range(100):
                results = store.get_into_ranges(
                    [first.ptr, second.ptr],
                    [["k", "k"], ["k"]],
                    [[[0], [1]], [[0]]],
                    [[[0], [PAGE // 2]], [[PAGE - 1]]],
                    [[[1], [1]], [[1]]],
                )
                assert results == [[[1], [1]], [[1]]]
                assert len({*first.buffer, *second.buffer}) == 1
        finally:
            stop.set()
        writing.result()


def test_a_writer_that_dies_in_a_put_session_leaves_its_key_free(python, cluster, store):
    script = """
import sys
from stores import *
store, layer = open_store(sys.argv[1]), Memory(b"dead")
assert store.batch_put_session_start(["k"], [PAGE]) == [0]
print("wrote", store.batch_put_from_multi_buffer_ranges(["k"], [[layer.addr]], [[4]], [[0]]))
input()
"""
    writer = python(script, cluster.address)
    assert writer.expect("wrote") == "[4]"
    writer.kill()

    def write(layer):
        memory = Memory(bytes([layer]) * 8)
        lists = [[memory.addr]], [[8]], [[8 * layer]]
        assert store.batch_put_from_multi_buffer_ranges(["k"], *lists) == [8]
        memory.bytes[:] = b"recycled"

    assert store.batch_put_session_start(["k"], [8 * 32]) == [0]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(1, 32)))
    assert store.batch_put_session_end(["k"]) == [0]
    assert cluster.open().get("k") == bytes(nth // 8 for nth in range(8 * 32))


def test_leases_never_overlap_and_their_room_comes_back_whole(store):
    pool, draw, held = BufferPool(store, alignment=4096), random.Random(2), []
    with pool.acquire(BLOCK) as whole:
        start = whole.ptr
    for _ in range(1000):
        if held and draw.random() < 0.45:
            held.pop(draw.randrange(len(held))).release()
        size = draw.randrange(1 << draw.randrange(18))
        if sum(lease.size for lease in held) + size <= 2 * BLOCK:
            held.append(pool.acquire(size, block=False))
        else:
            with pytest.raises(RuntimeError, match="exhausted"):
                pool.acquire(size, block=False)
        spans = sorted((lease.ptr, lease.ptr + max(lease.size, 1)) for lease in held)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
    assert any(not start <= lease.ptr < start + BLOCK for lease in held)
    held.clear()
    assert pool.acquire(BLOCK).ptr == start


def test_small_leases_past_the_first_block_share_another(store):
    pool = BufferPool(store)
    leases = [pool.acquire(1024) for _ in range(2 * BLOCK // 1024)]
    further = [lease.ptr for lease in leases[BLOCK // 1024 :]]
    assert further == list(range(further[0], further[0] + BLOCK, 1024))
    assert further[0] % (8 << 20) == 0


def test_a_full_pool_holds_up_no_put_and_a_release_ends_the_wait(store):
    pool = BufferPool(store, BLOCK)
    lease = pool.acquire(BLOCK)
    assert store.put("k", bytes(BLOCK)) == 0
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pool.acquire, 1, timeout=TIMEOUT)
        with pytest.raises(RuntimeError, match="timed out"):
            pool.acquire(1, timeout=0.02)
        lease.release()
        assert waiting.result().size == 1


def test_a_view_outlasts_its_pool_and_its_store(cluster):
    store = cluster.open()
    lease = BufferPool(store).acquire(PAGE)
    assert store.get_into("a", lease.ptr, PAGE) == PAGE
    view = lease.buffer[1:]
    store.close()
    del lease, store
    gc.collect()
    assert view == value_of("a")[1:]


def test_a_view_keeps_its_memory_when_the_collector_ends_its_lease_first(store):
    pool, seen = BufferPool(store), []

    class Owner:
        def __del__(self):
            pool.close()
            seen.append(bytes(self.view))

    lease = pool.acquire(4)
    owner = Owner()
    owner.view, owner.cycle = lease.buffer, owner
    owner.view[:] = b"kept"
    del lease, owner
    gc.collect()
    assert seen == [b"kept"]


def test_a_closed_pool_leaves_nothing_registered(store):
    pool = BufferPool(store)
    addrs = [lease.ptr for lease in [pool.acquire(BLOCK), pool.acquire(BLOCK)]]
    pool.close()
    for addr in addrs:
        assert store.get_into_ranges([addr], [["a"]], [[[0]]], [[[0]]], [[[0]]]) == [[[-600]]]


def test_the_allocator_can_be_called_from_c(store):
    alloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(get_alloc_func_addr())
    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(get_free_func_addr())
    addr = alloc(PAGE)
    assert store.get_into("a", addr, PAGE) == PAGE
    assert ctypes.string_at(addr, PAGE) == value_of("a")
    free(addr)
    assert MooncakeHostMemAllocator().free(addr) == -1
    assert alloc(0) is None
