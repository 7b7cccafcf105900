"""Whatever a node is called, other hosts reach it, and none is taken for another."""

import re

import pytest

from ranks import SIZE, Rank
from stores import MOONCAKE_CLIENT
from support import eventually

P2P = "P2PHANDSHAKE"
MASTER, METADATA = "192.0.2.1:50051", "http://192.0.2.1:8080/metadata"
FORWARDER = """
import socket, sys, threading

def pump(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)

def forward(listener, port):
    while True:
        ends = listener.accept()[0], socket.create_connection((sys.argv[1], port))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=pump, args=pair).start()

for port in (15000, 15001):
    threading.Thread(target=forward, args=(socket.create_server(("", port)), port)).start()
print("forwarding")
"""


def start_master(host, address="0.0.0.0"):
    flags = f"--rpc_address={address} --metrics_port=0 --enable_http_metadata_server"
    host.kvferry("master", *flags.split()).expect("listening on")
    return host


def listened_on(host, *only):
    lines = host.run("ss", "--no-header", "--listening", "--tcp", "--numeric", *only).splitlines()
    return {line.split()[3].rpartition(":")[0] for line in lines}


def crosses(host, read):
    """Whether `read()` succeeds, with bytes that `host` sends on its cable."""
    before = host.traffic()[1]
    return read() and host.traffic()[1] - before >= SIZE


def test_mooncake_clients_with_no_host_are_reached_and_get_their_names_back(hosts):
    reader = Rank(start_master(hosts.add()))
    flags = [f"--master_server_address={MASTER}", f"--metadata_server={METADATA}"]
    command = [MOONCAKE_CLIENT, *flags, "--global_segment_size=1mb"]
    pair = [hosts.add(), hosts.add()]
    nodes = [host.spawn(*command) for host in pair]
    assert reader.setup("localhost", METADATA, MASTER, 0) == 0

    def check(host, node, key):
        name, attached = node.expect("listening on"), Rank(host)
        assert name == f"{host.address}:50052"
        assert attached.attach("127.0.0.1:50052") == 0
        assert attached.put(key, "127.0.0.1:50052") == [name]
        assert crosses(host, lambda: reader.reads(key))

    for host, node in zip(pair, nodes, strict=True):
        check(host, node, host.name)
    successor = pair[0].spawn(*command, "--take-over")
    assert nodes[0].wait() == 0
    assert reader.reads(pair[0].name)
    check(pair[0], successor, "after a take-over")
    nodes[1].kill()
    check(pair[1], pair[1].spawn(*command), "after a crash")


@pytest.mark.parametrize(
    ("name", "metadata"),
    [("localhost", P2P), ("localhost:7", METADATA), ("127.0.0.1:7", P2P), ("0.0.0.0", METADATA)],
)
def test_ranks_of_one_name_read_each_other(hosts, name, metadata):
    places = [start_master(hosts.add()), hosts.add(), hosts.add()]
    # The first interface of the master's host leads nowhere.
    places[0].ip("link add decoy index 10 up type veth peer yoced", "link set yoced up")
    places[0].ip("address add 198.51.100.1/24 dev decoy", "route add default dev eth0")
    ranks = [Rank(host) for host in places]
    for rank, server in zip(ranks, ["127.0.0.1", "192.0.2.1", "192.0.2.1"], strict=True):
        servers = (it.replace("192.0.2.1", server) for it in (metadata, MASTER))
        assert rank.setup(name, *servers) == 0
        assert re.fullmatch(re.escape(name) + ("" if ":" in name else r":\d+"), rank.hostname())

    for nth, (host, rank) in enumerate(zip(places, ranks, strict=True)):
        assert rank.put(f"key {nth}", rank.hostname()) == [rank.hostname()]
        assert crosses(host, lambda nth=nth: ranks[nth - 1].reads(f"key {nth}"))

    # The names that a rank is shown mean the same when it says them.
    mover = ranks[1]
    segments = [mover.segments(f"key {nth}")[0] for nth in range(3)]
    assert len(set(segments)) == 3
    assert mover.move("key 0", segments[0], mover.hostname()) == 0
    eventually(lambda: mover.segments("key 0") == [mover.hostname()])


def test_a_cluster_on_loopback_stays_there(hosts):
    host = start_master(hosts.add("alpha", "127.0.1.1 alpha"), "127.0.0.1")
    master, metadata = (it.replace("192.0.2.1", "localhost") for it in (MASTER, METADATA))
    node = host.spawn(MOONCAKE_CLIENT, "--global_segment_size=1mb", f"--metadata_server={metadata}")
    ranks = {name: Rank(host) for name in ("localhost", "0.0.0.0", "alpha")}
    for name, rank in ranks.items():
        assert rank.initialize(name, metadata) == rank.setup(name, P2P, master) == 0
    node.expect("listening on")
    assert listened_on(host) == {"127.0.0.1", "127.0.1.1"}


def test_servers_beside_it_do_not_draw_a_loopback_node_out(hosts):
    host, metadata = hosts.add(), "http://127.0.0.1:8080/metadata"
    for command in [
        "metadata-server --host=0.0.0.0",
        "master --metrics_port=0",
        f"metadata-server --host={host.address} --port=50051",
    ]:
        host.kvferry(*command.split()).expect("listening on")
    rank = Rank(host)
    assert rank.initialize("127.0.0.1:7", metadata) == 0
    assert rank.setup("localhost", metadata, "127.0.0.1:50051") == 0
    ranks_ports = "( sport ge 12300 and sport le 17000 )"
    assert listened_on(host, ranks_ports) == {"127.0.0.1"}


def test_a_node_listens_only_where_it_must(hosts):
    _, chosen, told = start_master(hosts.add()), hosts.add(), hosts.add()
    command = ["node", "--capacity=1MiB", "--master", MASTER]
    for node in [chosen.kvferry(*command), told.kvferry(*command, "--listen=127.0.0.1")]:
        node.expect("listening on")
    assert (listened_on(chosen), listened_on(told)) == ({chosen.address}, {"127.0.0.1"})


def test_a_store_is_reached_though_its_shared_engine_is_on_loopback(hosts):
    reader, host = Rank(start_master(hosts.add())), hosts.add()
    lender = Rank(host)
    assert lender.initialize("localhost", P2P) == lender.setup("", "", MASTER, SIZE, True) == 0
    assert reader.setup("localhost", P2P, MASTER, 0) == 0
    lender.put("key")
    assert crosses(host, lambda: reader.reads("key"))


@pytest.mark.parametrize("metadata", [P2P, METADATA])
def test_engines_named_by_a_host_name_or_a_wildcard_are_reached(hosts, metadata):
    reader = Rank(start_master(hosts.add(etc_hosts="192.0.2.2 beta")))
    host = hosts.add("beta", "127.0.1.1 beta")
    assert reader.initialize("192.0.2.1", metadata) == 0
    # With a metadata store, an address that is nobody's is only a name.
    for name in ["beta", "0.0.0.0", *(["203.0.113.1"] if metadata != P2P else [])]:
        target = Rank(host)
        assert target.initialize(name, metadata) == 0
        port, addr = target.offer(name)
        session = name if metadata != P2P else f"{name.replace('0.0.0.0', host.address)}:{port}"
        assert crosses(host, lambda: reader.fetches(session, addr, name))  # noqa: B023


@pytest.mark.parametrize("metadata", [P2P, METADATA])
def test_an_engine_behind_nat_is_reached_at_the_address_that_it_is_given(hosts, metadata):
    gateway, inside, outside = start_master(hosts.add()), hosts.add(), hosts.add()
    outside.ip(f"route add unreachable {inside.address}")
    gateway.python(FORWARDER, inside.address).expect("forwarding")
    reader, target = Rank(outside), Rank(inside, MC_MIN_RPC_PORT="15000", MC_MAX_RPC_PORT="15001")
    assert reader.initialize(outside.address, metadata) == 0
    assert target.initialize(gateway.address, metadata) == 0
    port, addr = target.offer(1)
    session = f"{gateway.address}:{port}" if metadata == P2P else gateway.address
    assert crosses(gateway, lambda: reader.fetches(session, addr, 1))


def test_a_store_reaches_its_own_memory_where_nat_does_not_turn_back(hosts):
    rank = Rank(start_master(hosts.add()))
    assert rank.setup("203.0.113.1", P2P, MASTER) == 0
    assert rank.put("key") == [rank.hostname()]
    assert rank.reads("key")


def test_an_engine_s_name_is_refused_on_a_second_host_until_the_first_has_gone(hosts):
    reader, first, second = Rank(start_master(hosts.add())), hosts.add(), hosts.add()
    # Both then have the same port too.
    holder, rival = (Rank(host, MC_LEGACY_RPC_PORT_BINDING="1") for host in (first, second))
    name = "127.0.0.1:12345"
    assert reader.initialize("reader", METADATA) == holder.initialize(name, METADATA) == 0
    _, addr = holder.offer(1)
    assert rival.initialize(name, METADATA) == -1
    assert crosses(first, lambda: reader.fetches(name, addr, 1))
    holder.process.kill()
    assert rival.initialize(name, METADATA) == 0
