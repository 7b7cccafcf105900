"""An outage of the master is waited for once, by every kind of call."""

import asyncio
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from stores import PAGE, Cluster, attached, one, start_master, value_of
from support import Memory, eventually

TIMEOUT = 3


def timed(call):
    started = time.monotonic()
    return call(), time.monotonic() - started


def schedulers_calls(store):
    return [
        store.is_exist("a"),
        *store.batch_is_exist(["a"]),
        *store.batch_probe_key(["a"]),
        store.count_leading_hits(["a"]),
    ]


def other_calls(store):
    memory, context = Memory(PAGE), store.create_async_context(1)
    context.submit(*one("a", memory))
    assert context.wait_any()[1] == [-1]
    assert (store.get("a"), store.get_replica_desc("a"), store.health_check()) == (b"", [], 2)
    return [
        store.put("b", b"value"),
        store.upsert_from("b", memory.addr, PAGE),
        store.get_into("a", memory.addr, PAGE),
        *asyncio.run(store.batch_get_into_async(*one("a", memory))),
        *store.batch_get_session_start(["a"]),
        store.get_size("a"),
        store.remove("a"),
        store.remove_by_regex("a"),
        store.remove_all(),
    ]


@pytest.mark.parametrize(("strike", "is_attached"), [("kill", False), ("freeze", True)])
def test_an_outage_is_waited_for_once(spawn, monkeypatch, strike, is_attached):
    cluster = Cluster(spawn, "a")
    monkeypatch.setenv("KVFERRY_TIMEOUT", f"{TIMEOUT}s")
    store = attached(cluster.segments["a"]) if is_attached else cluster.open()

    getattr(cluster.master, strike)()
    (codes, took) = timed(lambda: schedulers_calls(store))
    assert codes == [-900] * 4
    assert took < TIMEOUT
    code, waited = timed(lambda: store.remove("a long wait"))
    assert code in (-900, -901)
    assert TIMEOUT - 0.5 < took + waited < 2 * TIMEOUT
    codes, took = timed(lambda: other_calls(store) + schedulers_calls(store))
    assert set(codes) == {-900}
    assert took < TIMEOUT

    if strike == "freeze":
        cluster.master.thaw()
    else:
        start_master(spawn, cluster.address.rpartition(":")[2]).expect("listening on")
    eventually(lambda: cluster.store.is_exist("a") == 1)
    assert (store.is_exist("a"), store.get("a")) == (1, value_of("a"))


def test_a_variable_lets_the_scheduler_s_calls_wait_longer(spawn, monkeypatch):
    cluster = Cluster(spawn, "b")
    monkeypatch.setenv("KVFERRY_EXISTS_TIMEOUT", " 3000MS\r\n")
    store = cluster.open()
    assert store.remove("a") == -704
    cluster.master.kill()
    code, took = timed(lambda: store.is_exist("a"))
    assert code == -900
    assert 1.5 < took < 8


def test_a_put_ends_before_lmcache_reuses_its_buffer(spawn, monkeypatch):
    cluster = Cluster(spawn, "a")
    connector = types.ModuleType("lmcache.connector.mooncakestore_connector")
    monkeypatch.setitem(sys.modules, connector.__name__, connector)
    store, memory = cluster.open(), Memory(PAGE)
    cluster.master.kill()
    with ThreadPoolExecutor() as threads:
        put = threads.submit(store.batch_put_from, *one("b", memory))
        time.sleep(1)
        start_master(spawn, cluster.address.rpartition(":")[2]).expect("listening on")
        assert put.result() in ([-900], [-901])
