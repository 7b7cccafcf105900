"""Tests that need RDMA devices. `cargo xtask test python` runs them in the lab."""

import json
import os

from engines import Target, registered, start_engine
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
