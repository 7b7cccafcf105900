"""The store's blocking calls: their results, their codes and what they log."""

import array
import ctypes
import gc
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvferry.store import (
    MooncakeHostMemAllocator,
    ReplicateConfig,
    SoftPinAction,
    bind_to_numa_node,
)
from stores import COMMAND, PAGE, Cluster, open_store, start_master, value_of
from support import Memory, eventually, free_port, pattern


def test_any_contiguous_buffer_is_a_value(store):
    values = [b"ab", bytearray(b"cd"), array.array("I", [1, 2]), (ctypes.c_uint16 * 3)(7, 8, 9)]
    keys = ["text \0 \u00e9", b"\xff bytes", "k" * 70_000, "ctypes"]
    assert store.put_batch(keys, values) == 0
    assert store.get_batch(keys) == [bytes(value) for value in values]
    values[1].extend(b"no export is left")
    assert store.put("grid", memoryview(b"abcdef").cast("B", (2, 3))) == 0
    assert store.get("grid") == b"abcdef"
    for wrong in ("text", 7, memoryview(b"abcd")[::2]):
        with pytest.raises(TypeError):
            store.put("wrong", wrong)
    for wrong in ("one key", [7]):
        with pytest.raises(TypeError):
            store.batch_is_exist(wrong)


def test_a_put_of_nothing_is_refused_in_every_form(store):
    memory = Memory(8)
    assert store.put_from("k", memory.addr, 0) == -600
    assert store.put_parts("k") == store.put_parts("k", b"", b"") == -600
    assert store.put_batch(["k", "empty"], [b"x", b""]) == -600
    assert store.batch_is_exist(["k", "empty"]) == [0, 0]
    assert store.get_batch([]) == []


def test_a_key_that_is_repeated_fills_every_target(store):
    first, second = Memory(PAGE), Memory(PAGE)
    assert store.batch_get_into(["a", "a"], [first.addr, second.addr], [PAGE] * 2) == [PAGE] * 2
    handles = store.batch_get_buffer(["a", "a"])
    copies = [first.bytes, second.bytes, *map(bytes, handles), *store.get_batch(["a", "a"])]
    assert copies == [value_of("a")] * 6


def test_buffers_may_add_up_to_more_than_the_value(store):
    assert store.put_parts("k", b"012", b"", b"34") == 0
    memory = Memory(b"." * 12)
    pieces = [[memory.addr + 8, 0, memory.addr, memory.addr + 4]], [[3, 0, 4, 4]]
    assert store.batch_get_into_multi_buffers(["k"], *pieces) == [5]
    assert memory.bytes == b"34......012."


def test_a_wild_address_fails_its_key_alone(store, caplog):
    memory = Memory(PAGE)
    assert store.batch_get_into(["a", "a"], [0, memory.addr], [PAGE] * 2) == [-600, PAGE]
    assert store.batch_put_from(["x", "y"], [memory.addr, 4096], [PAGE] * 2) == [0, -600]
    assert store.get_batch(["x", "y"]) == [value_of("a"), b""]
    assert "not memory of this process" in caplog.text


def test_a_batch_larger_than_the_staging_buffer_goes_in_waves(cluster, caplog):
    store = open_store(cluster.address, staging=100_000)
    values = [pattern(size, size) for size in (100_000, 1, 30_000, 9_000, 9_000, 70_001)]
    keys = [f"k{at}" for at in range(len(values))]
    assert store.put_batch(keys, values, ReplicateConfig(group_ids=["", "g", "", "", "", "g"])) == 0
    assert store.is_exist("k1") == 1
    assert store.batch_remove(["k5", "k4"]) == [-706, 0]
    assert store.get_batch([*keys, "a"]) == [*values[:4], b"", values[5], b""]
    assert store.put("long", bytes(100_001)) == -600
    assert "local_buffer_size is 100000" in caplog.text


def test_threads_share_a_small_staging_buffer(cluster):
    store = open_store(cluster.address, staging=64 << 10)

    def work(thread):
        for turn in range(25):
            key = f"{thread}/{turn}"
            value = pattern(key, 1 + (thread * 7919 + turn * 5003) % (64 << 10))
            assert store.put_parts(key, value[:100], value[100:]) == 0
            assert store.get(key) == value

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert store.put("whole", bytes(64 << 10)) == 0


def test_a_handle_is_writable_and_outlives_its_store(store):
    handle = store.get_buffer("a")
    store.close()
    view, addr = memoryview(handle), handle.ptr()
    assert len(handle) == handle.size() == PAGE
    del handle
    view[0:2] = b"xy"
    assert ctypes.string_at(addr, PAGE) == b"xy" + value_of("a")[2:]


def test_a_probe_takes_no_lease_and_a_leading_run_only_its_own(store):
    assert store.put_batch(["p", "q", "s"], [b"x"] * 3) == 0
    assert store.batch_probe_key(["p", "r", "s"]) == [1, 0, 1]
    assert store.count_leading_hits(["p", "q", "r", "s"]) == 2
    assert store.batch_remove(["p", "q", "s"]) == [-706, -706, 0]


def test_every_upsert_replaces(store):
    memory = Memory(b"memory")
    for upsert, value in [
        (lambda: store.upsert("a", b"plain"), b"plain"),
        (lambda: store.upsert_parts("a", b"pa", b"rts"), b"parts"),
        (lambda: store.upsert_batch(["a"], [b"batch"]), b"batch"),
        (lambda: store.upsert_from("a", memory.addr, 6), b"memory"),
    ]:
        assert (upsert(), store.get("a")) == (0, value)


def test_pins_decide_what_a_full_store_evicts(spawn):
    store = Cluster(spawn).open(segment=4 * PAGE)
    soft = ReplicateConfig(soft_pin_action=SoftPinAction.ENABLE, soft_pin_ttl_ms=600_000)
    assert store.put("hard", bytes(PAGE), ReplicateConfig(with_hard_pin=True)) == 0
    assert store.put("soft", bytes(PAGE), soft) == 0
    assert [store.put(f"k{at}", bytes(PAGE)) for at in range(8)] == [0] * 8
    assert store.batch_probe_key(["hard", "soft", "k0"]) == [1, 1, 0]
    assert store.put("all", bytes(4 * PAGE)) == -200
    soft.soft_pin_ttl_ms = 25 * 3_600_000
    assert store.put("too long", b"x", soft) == -600


def test_descriptors_name_the_segments_of_the_copies(spawn):
    cluster = Cluster(spawn, "a", "b")
    store, segments = cluster.store, cluster.segments
    assert store.put("both", b"xy", ReplicateConfig(replica_num=2)) == 0
    assert store.put("one", b"x", ReplicateConfig(preferred_segments=["?", segments["b"]])) == 0
    found = store.batch_get_replica_desc(["both", "none", "one"])
    assert {key: {copy.segment for copy in copies} for key, copies in found.items()} == {
        "both": set(segments.values()),
        "one": {segments["b"]},
    }
    assert (store.get_replica_desc("both")[0].size, store.get_replica_desc("none")) == (2, [])


def test_ranged_reads_span_sessions_and_stay_on_one_value(store):
    assert store.put_batch(["x", "y"], [b"0123", b"abcd"]) == 0
    assert store.batch_get_session_start(["x"]) + store.batch_get_session_start(["y"]) == [0, 0]
    memory = Memory(b"......")

    def read():
        addrs = [[memory.addr + at] for at in (0, 2, 4)]
        offsets = [[2], [0], [1]]
        return store.batch_get_into_multi_buffer_ranges(["x", "a", "y"], addrs, [[2]] * 3, offsets)

    assert (read(), memory.bytes) == ([2, -600, 2], b"23..bc")
    assert store.upsert("x", b"4567") == 0
    assert store.batch_get_session_end(["y"]) == 0
    assert read() == [-707, -600, -600]
    assert store.batch_get_session_start(["x"]) == [0]
    assert (read()[0], memory.bytes[:2]) == (2, b"67")
    assert store.batch_get_into_multi_buffer_ranges(["x"], [[memory.addr]], [[2]], [[]]) == [-600]


def test_each_kind_of_failure_is_logged_once_for_a_batch(store, caplog):
    memory = Memory(8)
    with caplog.at_level(logging.DEBUG, "kvferry"):
        codes = store.batch_get_into(["m1", "a", "m2", "a"], [memory.addr] * 4, [8] * 4)
    assert codes == [-704, -600, -704, -600]
    missed, refused = (record for record in caplog.records if "fails with" in record.message)
    assert (missed.levelname, refused.levelname) == ("DEBUG", "ERROR")
    assert '-704 for 2 of 4 keys, first "m1"' in missed.message
    assert f"has {PAGE} bytes and its buffers only 8" in refused.message
    assert store.remove_by_regex("(") == -600


def test_health_follows_the_master(cluster, store):
    assert (store.health_check(), store.get_total_qp_num()) == (0, 0)
    cluster.master.kill()
    assert store.health_check() == 2
    store.close()
    assert store.health_check() == 1


def test_a_killed_master_loses_no_key_and_brings_back_none(spawn, cluster, store):
    assert (store.put("removed", b"x"), store.remove("removed")) == (0, 0)
    cluster.master.kill()
    start_master(spawn, cluster.address.rpartition(":")[2]).expect("listening on")
    # On a busy machine the donor may report after the master has stopped waiting for it.
    eventually(lambda: store.is_exist("a") == 1)
    assert (store.get("a"), store.is_exist("removed")) == (value_of("a"), 0)


def test_a_store_follows_the_elected_master(spawn):
    port = free_port()
    redis = spawn("redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "")
    redis.expect("Ready to accept")
    election = f"redis://127.0.0.1:{port}"
    master = (*COMMAND, "master", "--rpc_port=0", "--metrics_port=0", "--election", election)
    leader = spawn(*master)
    store = open_store(election, segment=4 * PAGE)
    assert store.put("a", value_of("a")) == 0
    spawn(*master).expect("listening on")
    leader.kill()
    eventually(lambda: store.is_exist("a") == 1)
    assert store.get("a") == value_of("a")
    store.close()


def test_threads_that_come_and_go_all_get_their_answers(store):
    def work(pause):
        memory = Memory(PAGE)
        for _ in range(50):
            memory.bytes[:] = bytes(PAGE)
            assert store.get_into("a", memory.addr, PAGE) == PAGE
            assert memory.bytes == value_of("a")
            # So that calls find the runtime free, with another caller and with the deputy.
            time.sleep(pause)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [0, 0.001, 0.003, 0.007]))


def test_allocated_memory_outlives_its_allocator(store):
    addr = MooncakeHostMemAllocator().alloc(PAGE)
    gc.collect()
    assert store.register_buffer(addr, PAGE) == 0
    assert store.get_into("a", addr, PAGE) == PAGE
    assert ctypes.string_at(addr, PAGE) == value_of("a")
    assert store.unregister_buffer(addr) == 0
    allocator = MooncakeHostMemAllocator()
    assert [allocator.free(addr), allocator.free(addr), allocator.alloc(0)] == [0, -1, 0]


def test_binding_to_a_node_that_is_absent_only_warns(caplog):
    before = os.sched_getaffinity(0)
    bind_to_numa_node(4095)
    assert os.sched_getaffinity(0) == before
    assert "NUMA node 4095" in caplog.text


def test_the_prefetch_example_gets_every_page(spawn):
    example = Path(__file__).parent.parent / "examples" / "prefetch.py"
    run = spawn(sys.executable, example, Cluster(spawn).address)
    assert (run.expect("prefetched"), run.wait()) == ("512 of 512 pages", 0)


def test_a_lookup_may_have_200_000_keys(store):
    keys = [*map(str, range(199_999)), "a"]
    assert store.batch_is_exist(keys) == [0] * 199_999 + [1]
