"""A segment is preferred by the name that its user gave it."""

import pytest

from kvferry.store import MooncakeDistributedStore, ReplicateConfig
from stores import MOONCAKE_CLIENT, PAGE, Cluster, value_of
from support import free_port


@pytest.fixture
def cluster(spawn):
    return Cluster(spawn, "a")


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
