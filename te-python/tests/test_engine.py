"""`TransferEngine` between healthy nodes, with good and bad arguments."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from engines import SIZE, TARGET_SEED, Target, name_of, registered, start_engine
from kvferry.engine import Read, TransferEngine, TransferNotify, TransferOpcode
from support import Memory, eventually, free_port, pattern

PAGE = 4096


@pytest.fixture
def engine():
    return start_engine()


@pytest.fixture
def target(spawn):
    return Target(spawn)


@pytest.fixture
def http_metadata(kvferry):
    port = free_port()
    server = kvferry("metadata-server", "--host=127.0.0.1", f"--port={port}")
    server.expect("listening on")
    return server, f"http://127.0.0.1:{port}/metadata"


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_write_has_landed_when_it_returns(engine, target, is_registered):
    content = pattern(1, SIZE)
    source = registered(engine, content) if is_registered else Memory(content)
    assert engine.transfer_sync_write(target.name, source.addr, target.addr, SIZE) == 0
    assert target.holds(0, content)


def test_a_batch_read_fills_its_ranges_and_nothing_else(engine, target):
    local, offered = registered(engine, 5 * PAGE), pattern(TARGET_SEED, SIZE)
    buffers = [local.addr + 3 * PAGE, local.addr + PAGE, local.addr]
    remote = [target.addr, target.addr + 5, target.addr]
    assert engine.batch_transfer_sync_read(target.name, buffers, remote, [PAGE, 9, 0]) == 0
    expected = bytes(PAGE) + offered[5:14].ljust(2 * PAGE, b"\0") + offered[:PAGE] + bytes(PAGE)
    assert local.bytes == expected


def test_threads_send_the_same_bytes_at_once(engine, target):
    source = registered(engine, pattern(2, PAGE))

    def write(index):
        remote = [target.addr + (2 * index + half) * PAGE for half in (0, 1)]
        return engine.batch_transfer_sync_write(target.name, [source.addr] * 2, remote, [PAGE] * 2)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write, range(200))) == {0}
    assert target.holds(0, source.bytes * 400)


def test_batches_are_collected_once(engine, target):
    source, sink = registered(engine, pattern(3, PAGE)), registered(engine, 2 * PAGE)
    far = target.addr + PAGE
    ids = [
        engine.batch_transfer_async_write(target.name, [source.addr], [target.addr], [PAGE]),
        engine.batch_transfer_async_read(target.name, [sink.addr], [far], [PAGE]),
        engine.batch_transfer_async(target.name, [sink.addr + PAGE], [far + PAGE], [PAGE], Read),
    ]
    assert engine.get_batch_transfer_status(ids + ids) == 0
    assert target.holds(0, source.bytes)
    assert sink.bytes == pattern(TARGET_SEED, SIZE)[PAGE : 3 * PAGE]
    assert engine.get_batch_transfer_status(ids) == -1

    for remote, status in [(far, 1), (target.addr + SIZE, -1)]:
        batch = engine.transfer_submit_write(target.name, source.addr, remote, PAGE)
        assert eventually(lambda batch=batch: engine.transfer_check_status(batch)) == status
        assert engine.transfer_check_status(batch) == -1
    assert [engine.transfer_check_status(wrong) for wrong in (0, 2**64 - 1)] == [-1, -1]


def test_a_notify_follows_its_bytes(engine):
    peer = start_engine()
    source, sink = registered(engine, b"page"), registered(peer, 4)
    notify = TransferNotify("request", "done ✓")
    write = TransferEngine.TransferOpcode.Write
    assert (write, write.name, write.value) == (TransferOpcode.Write, "Write", 1)
    assert engine.transfer_sync(name_of(peer), source.addr, sink.addr, 4, write, notify) == 0
    assert engine.batch_transfer_sync(name_of(peer), [], [], [], write, notify=notify) == 0
    assert engine.transfer_sync(name_of(peer), source.addr, sink.addr, 5, write, notify) == -1
    assert [(it.name, it.msg) for it in peer.get_notifies()] == [("request", "done ✓")] * 2
    assert (sink.bytes, peer.get_notifies()) == (b"page", [])


def test_registration_gives_mooncakes_codes(engine):
    memory = Memory(4 * PAGE)
    first, second = memory.addr, memory.addr + 2 * PAGE
    assert engine.register_memory(first, 0) == -1
    assert engine.register_memory(buffer_addr=first, capacity=PAGE, location="cpu:0") == 0
    assert engine.register_memory(first + 1, PAGE) == -7
    assert engine.batch_register_memory([second, first], [PAGE, PAGE]) == -7
    assert engine.batch_register_memory([second, second], [PAGE, PAGE]) == -7
    assert engine.batch_register_memory([second], []) == -1
    assert engine.unregister_memory(second) == -3
    assert engine.unregister_memory(first + 1) == -3
    assert engine.batch_unregister_memory([second, first]) == -3
    assert engine.batch_register_memory([second, first], [PAGE, PAGE]) == 0
    assert engine.batch_unregister_memory([first, second]) == 0


def test_peers_reach_memory_only_while_it_is_registered(engine):
    peer = start_engine()
    name, source, sink = name_of(peer), Memory(b"abcd"), Memory(4)
    assert engine.get_first_buffer_address(name) == 0
    assert peer.register_memory(sink.addr, 4) == 0
    assert engine.get_first_buffer_address(name) == sink.addr
    assert engine.transfer_sync_write(name, source.addr, sink.addr, 2) == 0
    assert peer.unregister_memory(sink.addr) == 0
    assert engine.transfer_sync_write(name, source.addr, sink.addr, 4) == -1
    assert peer.register_memory(sink.addr, 4) == 0
    del peer
    assert engine.transfer_sync_write(name, source.addr, sink.addr, 4) == -1
    assert sink.bytes == b"ab\0\0"


@pytest.mark.parametrize("addr, size", [(0, 8), (PAGE, 8), (2**64 - 4, 8), (PAGE, 2**64 - 1)])
def test_a_wild_address_is_an_error(engine, addr, size):
    name, offered = name_of(engine), registered(engine, 8)
    assert engine.register_memory(addr, size) == -1
    assert engine.transfer_sync_read(name, addr, offered.addr, size) == -1
    assert engine.transfer_sync_write(name, offered.addr, addr, 8) == -1
    assert engine.transfer_submit_write(name, addr, offered.addr, size) == 0
    assert engine.write_bytes_to_buffer(addr, b"12345678", size) == -1
    assert engine.read_bytes_from_buffer(addr, size) == b""


def test_managed_buffers_are_registered_and_freed_once(engine):
    source, sink = engine.allocate_managed_buffer(10), engine.allocate_managed_buffer(10)
    assert engine.write_bytes_to_buffer(source, "text and more", 4) == 0
    assert engine.write_bytes_to_buffer(source, b"abc", 4) == -1
    assert engine.transfer_sync_write(name_of(engine), source, sink + 1, 4) == 0
    assert engine.read_bytes_from_buffer(sink, 6) == b"\0text\0"
    assert engine.unregister_memory(sink) == -1
    assert [engine.free_managed_buffer(sink, 10) for _ in range(2)] == [0, -3]
    assert engine.free_managed_buffer(registered(engine, 10).addr, 10) == -3
    assert [engine.allocate_managed_buffer(size) for size in (0, 2**62)] == [0, 0]


def test_each_failure_is_logged_with_its_cause_before_the_call_returns(engine, caplog):
    memory, nobody = registered(engine, 8), f"127.0.0.1:{free_port()}"
    for call, code, cause in [
        (lambda: engine.send_probe(nobody), -102, nobody),
        (lambda: engine.register_memory(memory.addr, 8), -7, "overlap"),
        (lambda: engine.batch_transfer_sync_write(nobody, [1], [], []), -1, "equally long"),
        (lambda: engine.transfer_check_status(99), -1, "no batch 99"),
        (lambda: engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), -1, "already"),
        (lambda: TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "%s", ""), -1, '"%s"'),
        (lambda: TransferEngine().initialize("127.0.0.1", "nfs://x", "tcp", ""), -1, "nfs"),
    ]:
        caplog.clear()
        assert call() == code
        [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
        assert record.name == "kvferry"
        assert f"returns {code}: " in record.getMessage()
        assert cause in record.getMessage()


@pytest.mark.parametrize("protocol", ["rdma", "", "TCP"])
def test_the_protocol_rdma_works_on_any_host(target, protocol):
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "") == 0
    sink = registered(engine, 8)
    assert engine.send_probe(target.name) == 0
    assert engine.transfer_sync_read(target.name, sink.addr, target.addr, 8) == 0
    assert sink.bytes == pattern(TARGET_SEED, SIZE)[:8]
    assert engine.get_total_qp_num() == 0
    assert json.loads(engine.get_local_topology("no_such_nic"))["cpu:0"] == [[], []]


@pytest.mark.parametrize("notices_the_death", [False, True])
def test_a_restarted_peer_is_found_again_by_name(spawn, http_metadata, notices_the_death):
    _, metadata = http_metadata
    engine, source = TransferEngine(), Memory(pattern(4, PAGE))
    bare = metadata.removeprefix("http://")
    assert engine.initialize_ext("127.0.0.1:1", bare, "tcp", "", "http") == 0

    def write(target):
        return engine.transfer_sync_write(target.name, source.addr, target.addr, PAGE)

    for _ in range(3):
        target = Target(spawn, "127.0.0.1:2", metadata)
        assert write(target) == 0 or write(target) == 0
        assert target.holds(0, source.bytes)
        target.process.kill()
        if notices_the_death:
            assert write(target) == -1


def test_nodes_that_have_met_outlast_the_metadata_server(spawn, http_metadata):
    server, metadata = http_metadata
    engine, target = start_engine("127.0.0.1:1", metadata), Target(spawn, "127.0.0.1:2", metadata)
    sink = Memory(8)
    assert engine.send_probe(target.name) == 0
    server.kill()
    assert engine.transfer_sync_read(target.name, sink.addr, target.addr + SIZE, 8) == -1
    assert engine.transfer_sync_read(target.name, sink.addr, target.addr, 8) == 0
    assert engine.send_probe("127.0.0.1:3") == -200


def test_a_device_list_of_none_means_all():
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", None) == 0
    assert TransferEngine().initialize_ext("127.0.0.1", "P2PHANDSHAKE", "tcp", None, "") == 0
