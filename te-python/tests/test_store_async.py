"""Gets in the background: the async context, and asyncio."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry.store import AsyncGetContext
from stores import PAGE, PATIENT, Cluster, one, value_of
from support import Memory, eventually

NOTHING = (AsyncGetContext.INVALID_TOKEN, [])
# The time that a get is given to reach a frozen donor.
MOMENT = 0.1


@pytest.fixture
def cluster(spawn, monkeypatch):
    for name, value in PATIENT.items():
        monkeypatch.setenv(name, value)
    return Cluster(spawn, "slow", "fast")


def test_a_context_is_full_until_an_operation_is_collected(store):
    context, memories = store.create_async_context(2), [Memory(PAGE) for _ in range(3)]
    tokens = {context.submit(*one("fast", memory)) for memory in memories[:2]}
    eventually(lambda: memories[0].bytes == memories[1].bytes == value_of("fast"))
    assert context.submit(*one("fast", memories[2])) == context.INVALID_TOKEN
    assert (context.in_flight, memories[2].bytes) == (2, bytes(PAGE))

    collected = [context.wait_any()]
    tokens.add(context.submit(*one("fast", memories[2])))
    collected += [context.wait_any(), context.wait_any()]
    assert sorted(collected) == [(token, [0]) for token in sorted(tokens)]
    assert (context.in_flight, context.wait_any()) == (0, NOTHING)


def test_every_other_failure_comes_with_the_results(store):
    context, memories = store.create_async_context(1), [Memory(PAGE) for _ in range(4)]
    addrs = [memory.addr for memory in memories]
    for batch, results in [
        ((["fast", "none", "slow", "fast"], addrs, [PAGE, PAGE, PAGE, 1]), [0, -1, 0, -1]),
        ((["fast", "slow"], addrs[:1], [PAGE] * 2), [-1, -1]),
        ((["fast"], [0], [PAGE]), [-1]),
        (([], [], []), []),
    ]:
        token = context.submit(*batch)
        assert token != context.INVALID_TOKEN
        assert context.wait_any() == (token, results)
    blank = bytes(PAGE)
    assert [it.bytes for it in memories] == [value_of("fast"), blank, value_of("slow"), blank]
    with pytest.raises(ValueError, match="timeout"):
        context.wait_any(-1)
    with pytest.raises(ValueError, match="max_concurrency"):
        store.create_async_context(0)


def test_results_come_in_the_order_that_they_finish(cluster, store):
    context, early, late = store.create_async_context(8), Memory(PAGE), Memory(PAGE)
    cluster.donors["slow"].freeze()
    first, second = context.submit(*one("slow", early)), context.submit(*one("fast", late))
    assert context.wait_any() == (second, [0])
    assert context.wait_any(0) == context.wait_any(timeout=0.05) == NOTHING
    assert context.in_flight == 1
    cluster.donors["slow"].thaw()
    assert context.wait_any(float("inf")) == (first, [0])
    assert (early.bytes, late.bytes) == (value_of("slow"), value_of("fast"))


def test_a_submit_waits_for_no_master_and_a_timed_wait_for_later_submits(cluster, store):
    context, memory = store.create_async_context(1), Memory(PAGE)
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(context.wait_any, 60)
        time.sleep(MOMENT)
        cluster.master.freeze()
        token = context.submit(*one("fast", memory))
        cluster.master.thaw()
        assert waiter.result() == (token, [0])


def test_racing_threads_collect_each_operation_once(store):
    context, submitted, collected = store.create_async_context(3), {}, []

    def work(key):
        for _ in range(40):
            memory = Memory(PAGE)
            while (token := context.submit(*one(key, memory))) == context.INVALID_TOKEN:
                collected.append(context.wait_any())
            submitted[token] = key, memory
            assert context.in_flight <= 3
        collected.extend(iter(context.wait_any, NOTHING))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, ["fast", "slow"] * 2))
    assert len(submitted) == 160
    assert sorted(it for it in collected if it != NOTHING) == [
        (it, [0]) for it in sorted(submitted)
    ]
    assert all(memory.bytes == value_of(key) for key, memory in submitted.values())


def test_closing_stops_the_work_in_flight_and_keeps_its_tokens(cluster, store):
    context, memories = store.create_async_context(4), [Memory(PAGE) for _ in range(3)]
    cluster.donors["slow"].freeze()
    tokens = [context.submit(*one("slow", memory)) for memory in memories[:2]]
    with ThreadPoolExecutor(2) as threads:
        waiter = threads.submit(context.wait_any)
        blocked = threads.submit(store.batch_get_into, *one("slow", memories[2]))
        time.sleep(MOMENT)
        assert store.close() == 0
        cluster.check_untouched("slow", *memories)
        assert blocked.result() == [-600]
        assert sorted([waiter.result(), context.wait_any()]) == [(it, [-1]) for it in tokens]
    late = context.submit(*one("fast", memories[0]))
    assert [context.wait_any(), context.wait_any()] == [(late, [-1]), NOTHING]


def test_dropping_a_context_stops_its_gets_and_no_others(cluster, store):
    dropped, kept = store.create_async_context(1), store.create_async_context(1)
    abandoned, wanted = Memory(PAGE), Memory(PAGE)
    cluster.donors["slow"].freeze()
    dropped.submit(*one("slow", abandoned))
    token = kept.submit(*one("slow", wanted))
    time.sleep(MOMENT)
    del dropped
    cluster.check_untouched("slow", abandoned)
    assert (kept.wait_any(), wanted.bytes) == ((token, [0]), value_of("slow"))


def test_awaited_gets_take_no_thread_or_descriptor_each(cluster, store):
    def usage():
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    async def main():
        memories, other = [Memory(PAGE) for _ in range(100)], Memory(PAGE)
        before = usage()
        cluster.donors["slow"].freeze()
        stuck = asyncio.gather(*(store.batch_get_into_async(*one("slow", it)) for it in memories))
        mixed = store.batch_get_into_async(["none", "fast"], [other.addr] * 2, [PAGE] * 2)
        assert await mixed == [-704, PAGE]
        await asyncio.sleep(MOMENT)
        assert usage() - before < 30
        cluster.donors["slow"].thaw()
        assert await stuck == [[PAGE]] * 100
        assert all(memory.bytes == value_of("slow") for memory in memories)

    asyncio.run(main())


def test_a_cancelled_get_has_stopped_when_its_task_hears_of_it(cluster, store):
    async def main():
        memory = Memory(PAGE)
        cluster.donors["slow"].freeze()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(store.batch_get_into_async(*one("slow", memory)), MOMENT)
        cluster.check_untouched("slow", memory)
        assert await store.batch_get_into_async(*one("slow", memory)) == [PAGE]

    asyncio.run(main())


def test_closing_a_loop_stops_its_gets_and_says_so(cluster, store, caplog):
    loop, memory = asyncio.new_event_loop(), Memory(PAGE)
    cluster.donors["slow"].freeze()
    task = loop.create_task(store.batch_get_into_async(*one("slow", memory)))
    loop.run_until_complete(asyncio.sleep(MOMENT))
    loop.close()
    cluster.check_untouched("slow", memory)
    eventually(lambda: "an event loop was closed" in caplog.text)
    assert not task.done()


def test_closing_the_store_ends_an_awaited_get(cluster, store):
    memory = Memory(PAGE)
    cluster.donors["slow"].freeze()
    threading.Timer(MOMENT, store.close).start()
    assert asyncio.run(store.batch_get_into_async(*one("slow", memory))) == [-600]
    cluster.check_untouched("slow", memory)
