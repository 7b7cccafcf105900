"""Tests that need RDMA devices. `cargo xtask test python` runs them in the lab."""

import json
import os

from engines import Target, registered, start_engine
from kvferry.store import BufferPool, MooncakeDistributedStore
from stores import start_master
from support import Memory, pattern

PAGE = 64 << 10


def test_registered_memory_goes_over_rdma_and_the_rest_over_tcp(spawn, caplog):
    near, far = (os.environ[f"KVFERRY_LAB_SIDE_{side}"].split(",")[0] for side in "AB")
    engine, target = start_engine(devices=near), Target(spawn, devices=far)
    assert json.loads(engine.get_local_topology(near))["cpu:0"] in ([[near], []], [[], [near]])
    assert engine.get_total_qp_num() == 0

    source, sink = registered(engine, pattern(1, 2 * PAGE)), registered(engine, PAGE)
    overlapping, remote = [source.addr + PAGE, source.addr], [target.addr, target.addr + PAGE]
    assert engine.batch_transfer_sync_write(target.name, overlapping, remote, [PAGE, 2 * PAGE]) == 0
    assert target.holds(0, source.bytes[PAGE:] + source.bytes)
    assert engine.transfer_sync_read(target.name, sink.addr, target.addr, PAGE) == 0
    assert sink.bytes == source.bytes[PAGE:]
    assert engine.get_total_qp_num() > 0

    # A failed call delivers the events that are queued.
    assert engine.transfer_check_status(0) == -1
    assert "tcp" not in caplog.text
    loose = Memory(pattern(2, PAGE))
    assert engine.transfer_sync_write(target.name, loose.addr, target.addr, PAGE) == 0
    assert target.holds(0, loose.bytes)
    assert engine.transfer_check_status(0) == -1
    assert "some requests fall back to tcp" in caplog.text


def test_a_mount_takes_sessions_and_gives_ranges_over_rdma(spawn, monkeypatch):
    monkeypatch.setenv("MC_FORCE_HCA", "1")
    master = start_master(spawn).expect("listening on")
    user, lender = MooncakeDistributedStore(), MooncakeDistributedStore()
    for store, side in zip((user, lender), "AB", strict=True):
        device = os.environ[f"KVFERRY_LAB_SIDE_{side}"].split(",")[0]
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 20, "rdma", device, master) == 0
    mount = lender.allocate_and_mount_segment(1 << 20, "rdma")

    value = pattern(3, PAGE)
    lease = BufferPool(user).acquire(2 * PAGE)
    lease.buffer[:PAGE] = value
    assert user.batch_put_session_start(["key"], [PAGE]) == [0]
    assert user.batch_put_from_multi_buffer_ranges(["key"], [[lease.ptr]], [[PAGE]], [[0]]) == [
        PAGE
    ]
    assert user.batch_put_session_end(["key"]) == [0]
    ranges = [[[PAGE, PAGE + 100]]], [[[5000, 7]]], [[[100, 200]]]
    assert user.get_into_ranges([lease.ptr], [["key"]], *ranges) == [[[100, 200]]]
    assert lease.buffer[PAGE : PAGE + 300] == value[5000:5100] + value[7:207]
    assert user.get_total_qp_num() > 0

    assert lender.unmount_and_free_segment(mount["segment_ids"]) == 0
    assert user.is_exist("key") == 0
