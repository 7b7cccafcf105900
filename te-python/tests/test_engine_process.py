"""The engine as a guest in its process: signals, threads, forks, the exit and the log."""

import signal
import threading
import time

import pytest

from engines import SIZE, TARGET_SEED, Target, registered, start_engine
from kvferry.engine import TransferEngine
from support import Memory, eventually, pattern

CONNECTED = """
import os, sys, threading, time
from engines import *
name, addr = sys.argv[1], int(sys.argv[2])
engine = start_engine()
memory = registered(engine, SIZE)
assert engine.transfer_sync_read(name, memory.addr, addr, SIZE) == 0
"""


@pytest.fixture
def target(spawn):
    return Target(spawn)


@pytest.mark.parametrize(
    "call",
    [
        "engine.transfer_sync_read(name, memory.addr, addr, SIZE)",
        "engine.get_batch_transfer_status("
        "[engine.batch_transfer_async_read(name, [memory.addr], [addr], [SIZE])])",
        "engine.send_probe(name)",
    ],
)
def test_ctrl_c_stops_the_transfer_and_then_raises(python, target, call):
    script = f"""{CONNECTED}
print("connected")
input()
try:
    threading.Timer(0.2, print, ["blocked"]).start()
    {call}
except KeyboardInterrupt:
    memory.bytes[:] = canary = b"c" * SIZE
    print("interrupted", time.monotonic())
input()
other = Memory(SIZE)
assert engine.transfer_sync_read(name, other.addr, addr, SIZE) == 0
time.sleep(0.2)
print("intact", memory.bytes == canary)
"""
    caller = python(script, target.name, target.addr, MC_TRANSFER_TIMEOUT="100")
    caller.expect("connected")
    target.process.freeze()
    caller.send()
    caller.expect("blocked")
    sent = time.monotonic()
    caller.signal(signal.SIGINT)
    assert float(caller.expect("interrupted")) - sent < 1
    target.process.thaw()
    caller.send()
    assert caller.expect("intact") == "True"


def test_other_threads_run_while_a_call_blocks(target):
    engine = start_engine()
    sink, codes = registered(engine, SIZE), []
    assert engine.send_probe(target.name) == 0
    target.process.freeze()
    caller = threading.Thread(
        target=lambda: codes.append(
            engine.transfer_sync_read(target.name, sink.addr, target.addr, SIZE)
        )
    )
    caller.start()
    caller.join(0.3)
    # Had the call kept the GIL, it would have timed out before this thread could get here.
    assert codes == []
    target.process.thaw()
    caller.join()
    assert (codes, sink.bytes) == ([0], pattern(TARGET_SEED, SIZE))


def test_other_threads_run_while_the_destructor_blocks(kvferry):
    server = kvferry("metadata-server", "--host=127.0.0.1", "--port=0")
    port = server.expect("listening on").removesuffix("/metadata").rpartition(":")[2]
    engines = [start_engine("127.0.0.1:1", f"http://127.0.0.1:{port}/metadata")]
    server.freeze()
    destroyer = threading.Thread(target=engines.clear)
    destroyer.start()
    destroyer.join(0.3)
    assert destroyer.is_alive()
    server.thaw()
    destroyer.join()


def test_a_timeout_and_the_destructor_let_go_of_memory(target, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "1")
    engine, memory = start_engine(), Memory(SIZE)
    eventually(lambda: engine.transfer_sync_read(target.name, memory.addr, target.addr, 1) == 0)
    target.process.freeze()
    read = (target.name, [memory.addr], [target.addr], [SIZE])
    batch = engine.batch_transfer_async_read(*read)
    assert engine.batch_transfer_async_read(*read) > batch > 0
    assert eventually(lambda: engine.transfer_check_status(batch)) == -2
    engine = None
    memory.bytes[:] = canary = b"c" * SIZE
    target.process.thaw()
    assert target.holds(0, pattern(TARGET_SEED, SIZE))
    time.sleep(0.2)
    assert memory.bytes == canary


def check_every_call_fails(engine):
    memory, name = Memory(8), "127.0.0.1:1"
    one, many = (name, memory.addr, 1, 8), (name, [memory.addr], [1], [8])
    assert {
        engine.get_rpc_port(),
        engine.get_total_qp_num(),
        engine.register_memory(memory.addr, 8),
        engine.batch_register_memory([memory.addr], [8]),
        engine.unregister_memory(memory.addr),
        engine.batch_unregister_memory([memory.addr]),
        engine.free_managed_buffer(memory.addr, 8),
        engine.write_bytes_to_buffer(memory.addr, b"x", 1),
        engine.send_probe(name),
        engine.transfer_sync_read(*one),
        engine.batch_transfer_sync_write(*many),
        engine.get_batch_transfer_status([1]),
        engine.transfer_check_status(1),
    } == {-1}
    assert {
        engine.allocate_managed_buffer(8),
        engine.get_first_buffer_address(name),
        engine.transfer_submit_write(*one),
        engine.batch_transfer_async_read(*many),
    } == {0}
    assert (engine.get_notifies(), engine.read_bytes_from_buffer(memory.addr, 8)) == ([], b"")


def test_calls_before_initialize_give_codes(caplog):
    check_every_call_fails(TransferEngine())
    assert "call initialize first" in caplog.text


def test_a_forked_child_gets_codes_and_leaves_the_parent_alone(python, target):
    script = f"""{CONNECTED}
from test_engine_process import check_every_call_fails
codes, stop = set(), threading.Event()
def keep_reading():
    while not stop.is_set():
        codes.add(engine.transfer_sync_read(name, memory.addr, addr, 4096))
reader = threading.Thread(target=keep_reading)
reader.start()
for round in range(6):
    if (child := os.fork()) == 0:
        check_every_call_fails(engine)
        if round % 2:
            del engine
        own, sink = start_engine(), Memory(SIZE)
        assert own.transfer_sync_read(name, sink.addr, addr, SIZE) == 0
        assert sink.bytes == pattern(TARGET_SEED, SIZE)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
stop.set()
reader.join()
assert codes == {{0}}
assert start_engine().send_probe(name_of(engine)) == 0
"""
    parent = python(script, target.name, target.addr)
    assert parent.wait() == 0, parent.output
    assert "belongs to the process that forked this one" in parent.output


def test_the_interpreter_exits_with_engines_at_work(python, target):
    script = f"""
import atexit
atexit.register(lambda: print("late", engine.transfer_sync_read(name, memory.addr, addr, 8)))
{CONNECTED}
def repeat(*args):
    while True:
        engine.transfer_sync_read(*args)
for args in [(name, memory.addr, addr, SIZE), (name, 0, 0, 1)] * 2:
    threading.Thread(target=repeat, args=args, daemon=True).start()
engine.batch_transfer_async_read(name, [memory.addr], [addr], [SIZE])
time.sleep(0.05)
"""
    for _ in range(3):
        process = python(script, target.name, target.addr)
        assert process.wait() == 0, process.output[-2000:]
        assert "panicked" not in process.output
        assert "late -1" in process.output


LOGGED = """
from kvferry.engine import TransferEngine
print("code", TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
"""


@pytest.mark.parametrize("level, is_shown", [("info", True), ("ERROR", False)])
def test_mc_log_level_chooses_what_is_shown(python, level, is_shown):
    process = python(LOGGED, MC_LOG_LEVEL=level, MC_TE_METRIC="1")
    assert process.wait() == 0
    assert process.output.count("WARNING kvferry: the variable MC_TE_METRIC") == is_shown


def test_a_bad_log_level_is_refused_by_name(python):
    process = python(LOGGED, MC_LOG_LEVEL="LOUD")
    process.expect("initialize returns -1: MC_LOG_LEVEL")
    assert process.expect("code") == "-1"


def test_events_reach_the_log_while_no_call_is_made(python):
    script = f"""
import logging
logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
{LOGGED}
input()
"""
    python(script, MC_TE_METRIC="1").expect("kvferry WARNING the variable MC_TE_METRIC")


def test_a_flood_of_events_is_cut_short_and_counted(python):
    unknown = {f"MC_UNKNOWN_{number}": "1" for number in range(130)}
    process = python(LOGGED, **unknown)
    assert process.wait() == 0
    assert process.output.count("has no effect") == 100
    assert "lines=30" in process.output
