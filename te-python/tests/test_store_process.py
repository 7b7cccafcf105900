"""The store as a guest in its process: signals, threads, forks and the exit."""

import asyncio
import signal
import threading
import time

import pytest

from kvferry.store import MooncakeDistributedStore
from stores import PAGE, PATIENT, Cluster, one, value_of
from support import Memory

CONNECTED = """
import asyncio, os, signal, sys, threading
from stores import *
store = open_store(sys.argv[1])
memory = Memory(PAGE)
assert store.register_buffer(memory.addr, PAGE) == 0
assert store.get_into("a", memory.addr, PAGE) == PAGE
"""
BLOCKED = f"""{CONNECTED}
assert store.batch_get_session_start(["a"]) == [0]
print("connected")
input()
threading.Timer(0.2, print, ["blocked"]).start()
"""
CHECK_CANARY = """
memory.bytes[:] = CANARY
print("stopped", time.monotonic())
input()
assert open_store(sys.argv[1]).get("a") == value_of("a")
time.sleep(0.1)
print("intact", memory.bytes == CANARY)
"""


def stop_with(number, caller, frozen):
    """Signals `caller` while it waits for `frozen`, and checks that it lets go within a second."""
    caller.expect("connected")
    frozen.freeze()
    caller.send()
    caller.expect("blocked")
    sent = time.monotonic()
    caller.signal(number)
    assert float(caller.expect("stopped")) - sent < 1
    frozen.thaw()
    caller.send()
    assert (caller.expect("intact"), caller.wait()) == ("True", 0)


@pytest.mark.parametrize(
    ("frozen", "call"),
    [
        ("donor", "store.batch_get_into(*one('a', memory))"),
        ("donor", "store.batch_get_into_multi_buffer_ranges(['a'], [[memory.addr]], [[9]], [[1]])"),
        ("donor", "asyncio.run(store.batch_get_into_async(*one('a', memory)))"),
        ("donor", "store.put_from('k', memory.addr, PAGE)"),
        ("donor", "store.put('k', value_of('a'))"),
        ("donor", "store.create_async_context(1).wait_any(60)"),
        ("master", "store.get_into('a', memory.addr, PAGE)"),
        ("master", "open_store(sys.argv[1])"),
    ],
)
def test_ctrl_c_stops_the_call_and_then_raises(python, cluster, frozen, call):
    script = f"""{BLOCKED}
try:
    {call}
    sys.exit("it was not interrupted")
except KeyboardInterrupt:
    pass
{CHECK_CANARY}
assert store.get("k") in (b"", value_of("a"))
assert store.put("whole", bytes(1 << 20)) == 0
"""
    process = cluster.master if frozen == "master" else cluster.donors["a"]
    stop_with(signal.SIGINT, python(script, cluster.address, **PATIENT), process)


def test_a_signal_s_handler_may_close_the_store_under_a_call(python, cluster):
    script = f"""{BLOCKED}
signal.signal(signal.SIGTERM, lambda *_: store.close())
assert store.get_into("a", memory.addr, PAGE) == -600
{CHECK_CANARY}"""
    stop_with(signal.SIGTERM, python(script, cluster.address, **PATIENT), cluster.donors["a"])


def test_ctrl_c_just_before_an_operation_ends_leaves_it_to_be_collected(python, cluster):
    script = f"""{CONNECTED}
print("connected")
input()
context = store.create_async_context(1)
token = context.submit(*one("a", memory))
try:
    threading.Timer(0.22, lambda: (signal.raise_signal(signal.SIGINT), store.close())).start()
    context.wait_any()
except KeyboardInterrupt:
    print("kept", context.wait_any() == (token, [-1]))
"""
    caller = python(script, cluster.address, **PATIENT)
    caller.expect("connected")
    cluster.donors["a"].freeze()
    caller.send()
    assert caller.expect("kept") == "True"


def test_other_threads_run_while_calls_block(cluster, monkeypatch):
    monkeypatch.setenv("KVFERRY_EXISTS_TIMEOUT", "10s")
    store, memory, results = cluster.open(), Memory(PAGE), {}
    context = store.create_async_context(1)
    calls = {
        "get": lambda: store.get("a") == value_of("a"),
        "put": lambda: store.put("k", b"x") == 0,
        "exists": lambda: store.is_exist("a") == 1,
        "remove": lambda: store.remove("none") == -704,
        "wait": lambda: (context.submit(*one("a", memory)), [0]) == context.wait_any(),
        "setup": lambda: cluster.open().close() == 0,
    }
    threads = [
        threading.Thread(target=lambda it=it: results.update({it: calls[it]()})) for it in calls
    ]
    cluster.master.freeze()
    for thread in threads:
        thread.start()
    time.sleep(0.3)
    # A call that kept the GIL would have timed out before this thread could get here.
    assert results == {}
    cluster.master.thaw()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(calls, True)


@pytest.mark.parametrize(
    "end", [list.clear, lambda stores: stores[0].close()], ids=["del", "close"]
)
def test_other_threads_run_while_a_store_ends(cluster, kvferry, end):
    server = kvferry("metadata-server", "--host=127.0.0.1", "--port=0")
    port = server.expect("listening on").removesuffix("/metadata").rpartition(":")[2]
    stores = [MooncakeDistributedStore()]
    place = "127.0.0.1", f"http://127.0.0.1:{port}/metadata"
    assert stores[0].setup(*place, PAGE, PAGE, "tcp", "", cluster.address) == 0
    server.freeze()
    ender = threading.Thread(target=end, args=[stores])
    ender.start()
    ender.join(0.3)
    assert ender.is_alive()
    server.thaw()
    ender.join()


def test_the_destructor_leaves_the_store(spawn):
    cluster = Cluster(spawn)
    donor = cluster.open(segment=PAGE)
    assert cluster.store.put("k", b"x") == 0
    del donor
    assert cluster.store.is_exist("k") == 0


def check_refuses_everything(store):
    memory = Memory(PAGE)
    pieces = ["a"], [[memory.addr]], [[PAGE]]
    codes = [
        store.put("k", b"x"),
        store.upsert_from("k", memory.addr, PAGE),
        store.is_exist("a"),
        store.get_size("a"),
        store.count_leading_hits(["a"]),
        store.remove("a", force=True),
        store.remove_all(force=True),
        store.remove_by_regex("a"),
        store.register_buffer(memory.addr, PAGE),
        store.unregister_buffer(memory.addr),
        store.batch_get_session_end(["a"]),
        store.get_total_qp_num(),
        *store.batch_probe_key(["a"]),
        *store.batch_get_session_start(["a"]),
        *store.batch_get_into(*one("a", memory)),
        *store.batch_put_from_multi_buffers(*pieces),
        *store.batch_get_into_multi_buffer_ranges(*pieces, [[0]]),
        *asyncio.run(store.batch_get_into_async(*one("a", memory))),
    ]
    assert codes == [-600] * 18
    assert (store.get("a"), store.get_buffer("a"), store.get_replica_desc("a")) == (b"", None, [])
    assert (store.get_hostname(), store.health_check(), store.close()) == ("", 1, 0)
    with pytest.raises(RuntimeError):
        store.create_async_context(1)


def test_calls_before_setup_and_after_close_are_refused(cluster, caplog):
    check_refuses_everything(MooncakeDistributedStore())
    cluster.store.close()
    check_refuses_everything(cluster.store)
    assert "not set up, or has been closed" in caplog.text


def test_a_forked_child_is_refused_and_leaves_its_parent_unharmed(python, cluster):
    script = f"""{CONNECTED}
import pytest
from test_store_process import check_refuses_everything
donor, context = open_store(sys.argv[1], segment=PAGE), store.create_async_context(1)
assert store.put("own", b"x", ReplicateConfig(preferred_segment=donor.get_hostname())) == 0
print("connected")
input()
token = context.submit(*one("a", memory))
if (child := os.fork()) == 0:
    check_refuses_everything(store)
    pytest.raises(RuntimeError, context.wait_any)
    pytest.raises(RuntimeError, context.submit, [], [], [])
    del store, donor, context
    sys.exit(0 if open_store(sys.argv[1]).get("own") == b"x" else 1)
print("child ended with", os.waitpid(child, 0)[1])
assert context.wait_any() == (token, [0])
assert store.get_batch(["own", "a"]) == [b"x", value_of("a")]
"""
    parent = python(script, cluster.address, **PATIENT)
    parent.expect("connected")
    cluster.donors["a"].freeze()
    parent.send()
    assert parent.expect("child ended with") == "0", parent.output
    cluster.donors["a"].thaw()
    assert parent.wait() == 0, parent.output


def test_the_interpreter_exits_cleanly_with_work_in_flight(python, cluster):
    script = f"""{BLOCKED}
donor, context = open_store(sys.argv[1], segment=PAGE), store.create_async_context(1)
context.submit(*one("a", memory))
threading.Thread(target=store.get, args=["a"], daemon=True).start()
"""
    caller = python(script, cluster.address, **PATIENT)
    caller.expect("connected")
    cluster.donors["a"].freeze()
    caller.send()
    assert caller.wait() == 0, caller.output


def test_the_exit_stops_a_get_that_the_hot_cache_would_serve(python, cluster):
    script = f"""
import atexit
@atexit.register
def after_the_package_s_handler():
    memory.bytes[:] = CANARY
    print("exiting")
    print("intact", (context.wait_any(), memory.bytes) == ((token, [-1]), CANARY))
{CONNECTED}
print("connected")
input()
context = store.create_async_context(1)
token = context.submit(*one("a", memory))
"""
    hot = {"MC_STORE_LOCAL_HOT_CACHE_SIZE": "16mb", "MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD": "1"}
    caller = python(script, cluster.address, **hot, **PATIENT)
    caller.expect("connected")
    cluster.master.freeze()
    caller.send()
    caller.expect("exiting")
    cluster.master.thaw()
    assert (caller.expect("intact"), caller.wait()) == ("True", 0)
