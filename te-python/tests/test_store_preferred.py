"""A segment is preferred by the name that its user gave it."""

import socket

import pytest

from kvferry.engine import TransferEngine
from kvferry.store import MooncakeDistributedStore, ReplicateConfig
from stores import MOONCAKE_CLIENT, PAGE, value_of
from support import Memory, free_port


@pytest.fixture
def metadata(kvferry):
    address = kvferry("metadata-server", f"--port={free_port()}").expect("listening on")
    return f"http://{address}/metadata"


def lender(cluster, name, metadata):
    store = MooncakeDistributedStore()
    assert store.setup(name, metadata, 4 * PAGE, PAGE, "tcp", "", cluster.address) == 0
    return store


def segments_taken(writer, preferred):
    """By puts while every segment has room, and again once none has."""
    config, segments = ReplicateConfig(preferred_segment=preferred), set()
    assert writer.remove_all(force=True) >= 0
    for fill in (0, 160):
        assert not any(writer.put(f"filler {nth}", bytes(PAGE)) for nth in range(fill))
        for key in (f"{fill} {nth}" for nth in range(2)):
            assert writer.put(key, value_of(key), config) == 0
            segments.add(writer.get_replica_desc(key)[0].segment)
    return segments


@pytest.mark.parametrize("name", ["127.0.0.2", "127.0.0.2:7", "localhost", "localhost:7"])
def test_without_a_metadata_server(cluster, name):
    store = lender(cluster, name, "P2PHANDSHAKE")
    writer = store if name == "localhost" else cluster.store
    assert segments_taken(writer, name) == {store.get_hostname()}


@pytest.mark.parametrize("name", ["127.0.0.2", "127.0.0.2:7", "localhost", "localhost:7"])
def test_with_one_where_the_engine_is_on_another_host(cluster, metadata, monkeypatch, name):
    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", "127.0.0.3")
    store = lender(cluster, name, metadata)
    writer = store if name == "localhost" else cluster.store
    assert segments_taken(writer, name) == {store.get_hostname()}


def test_the_ranks_of_one_host_are_told_apart_by_get_hostname(cluster):
    ranks = [lender(cluster, "127.0.0.2", "P2PHANDSHAKE") for _ in range(2)]
    for name in (rank.get_hostname() for rank in ranks):
        assert segments_taken(cluster.store, name) == {name}


def test_a_name_gets_a_port_of_mooncakes_range_that_nothing_else_has(cluster, monkeypatch):
    assert 12300 <= int(cluster.store.get_hostname().removeprefix("127.0.0.1:")) <= 14300
    with socket.create_server(("127.0.0.2", 0)) as listener:
        port = listener.getsockname()[1]
        monkeypatch.setenv("MC_STORE_CLIENT_MIN_PORT", str(port))
        monkeypatch.setenv("MC_STORE_CLIENT_MAX_PORT", str(port))
        late = MooncakeDistributedStore()
        settings = "127.0.0.2", "P2PHANDSHAKE", 0, PAGE, "tcp", "", cluster.address
        assert late.setup(*settings) == -600
    first = lender(cluster, "127.0.0.2", "P2PHANDSHAKE")
    assert (first.get_hostname(), late.setup(*settings)) == (f"127.0.0.2:{port}", -600)


def test_in_a_metadata_store_the_engine_has_that_name_too(cluster, metadata, monkeypatch):
    monkeypatch.setenv("MC_STORE_CLIENT_MAX_PORT", "12303")
    engines = [TransferEngine() for _ in range(3)]
    for port, engine in enumerate(engines, 12300):
        assert engine.initialize(f"127.0.0.2:{port}", metadata, "tcp", "") == 0
    store, name = lender(cluster, "127.0.0.2", metadata), "127.0.0.2:12303"
    assert store.put("key", value_of("key"), ReplicateConfig(preferred_segment=name)) == 0
    copy = store.get_replica_desc("key")[0].get_memory_descriptor().buffer_descriptor
    assert copy.transport_endpoint == store.get_hostname() == name
    sink = Memory(PAGE)
    assert engines[0].transfer_sync_read(name, sink.addr, copy.buffer_address, PAGE) == 0
    assert sink.bytes == value_of("key")


def test_a_name_has_one_lender_and_is_free_once_that_closes(python, cluster):
    name, guest = "127.0.0.2:7", MooncakeDistributedStore()
    assert guest.setup(name, "P2PHANDSHAKE", 0, PAGE, "tcp", "", cluster.address) == 0
    script = f"""
import os, sys, stores
store = stores.MooncakeDistributedStore()
assert store.setup("{name}", "P2PHANDSHAKE", 1 << 20, 0, "tcp", "", sys.argv[1]) == 0
name, (reader, writer) = store.get_hostname(), os.pipe()
if os.fork() == 0:
    os.close(writer)
    print(f"lending as {name}")
    os._exit(len(os.read(reader, 1)))
input()
print("closed with", store.close(hand_over_timeout=0))
input()
"""
    first = python(script, cluster.address)
    assert first.expect("lending as") == guest.get_hostname() == name
    second = lender(cluster, name, "P2PHANDSHAKE")
    assert second.get_hostname() != name
    assert segments_taken(guest, second.get_hostname()) == {second.get_hostname()}

    first.send("close, while the forked child lives")
    assert first.expect("closed with") == "0"
    assert lender(cluster, name, "P2PHANDSHAKE").get_hostname() == name


@pytest.mark.parametrize("preferred", ["127.0.0.2", "127.0.0.2:{port}"])
def test_mooncake_client(spawn, cluster, preferred):
    port = free_port()
    flags = f"--host=127.0.0.2 --port={port} --master_server_address={cluster.address}"
    node = spawn(MOONCAKE_CLIENT, *flags.split(), "--global_segment_size=1mb")
    address = node.expect("listening on")
    assert segments_taken(cluster.store, preferred.format(port=port)) == {address}


def test_the_same_node_is_the_writers_own_donor_and_then_its_host(cluster):
    # The prompt's head is on the cluster's donor, which would draw the rest.
    def segment_of_tail(writer, key):
        assert writer.batch_is_exist(["a", key]) == [1, 0]
        assert writer.put(key, b"x", ReplicateConfig(prefer_alloc_in_same_node=True)) == 0
        return writer.get_replica_desc(key)[0].segment

    ranks = [lender(cluster, "127.0.0.2", "P2PHANDSHAKE") for _ in range(2)]
    names = [rank.get_hostname() for rank in ranks]
    assert [segment_of_tail(rank, rank.get_hostname()) for rank in ranks] == names
    guest = MooncakeDistributedStore()
    assert guest.setup("127.0.0.2", "P2PHANDSHAKE", 0, PAGE, "tcp", None, cluster.address) == 0
    assert segment_of_tail(guest, "guest") in names
