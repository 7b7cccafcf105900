"""With no secret, ports that listen beyond loopback serve only the trusted networks."""

import pytest

from ranks import Rank
from support import eventually

P2P, MASTER, FAR = "P2PHANDSHAKE", "192.0.2.1:50051", "198.51.100.7"
REASON = "is on no network that the listener trusts"
CURL = ["curl", "-qsi", "--noproxy", "*", "http://192.0.2.1:9003/metrics"]


def start_store(host, **variables):
    master = host.kvferry("master", "--rpc_address=0.0.0.0", **variables)
    master.expect("listening on")
    donor = Rank(host, **variables)
    assert donor.setup(host.address, P2P, MASTER) == 0
    donor.put("key")
    return master, donor


def add_far_host(hosts, server, address=FAR):
    """A host on another subnet than `server`, with routes between the two."""
    far = hosts.add()
    far.ip("address flush eth0", f"address add {address} dev eth0", "route add default dev eth0")
    server.ip(f"route add {address} dev eth0")
    far.address = address
    return far


def reads(host, **variables):
    rank = Rank(host, **variables)
    return rank.setup(host.address, P2P, MASTER, 0) == 0 and rank.reads("key")


def test_a_public_network_is_refused_and_both_ends_say_why(hosts):
    server = hosts.add()
    master, donor = start_store(server)
    assert reads(hosts.add())
    assert reads(add_far_host(hosts, server, "10.9.8.7"))

    far = add_far_host(hosts, server)
    assert donor.initialize(server.address, P2P) == 0
    stranger, (port, addr) = Rank(far), donor.offer("seed")
    assert stranger.setup(FAR, P2P, MASTER, 0) != 0
    assert stranger.initialize(FAR, P2P) == 0
    assert not stranger.fetches(f"{server.address}:{port}", addr, "seed")
    eventually(lambda: stranger.process.output.count(f"{FAR} {REASON}") >= 2)
    assert f"{FAR} {REASON}" in far.run(*CURL)
    for process in (master, donor.process):
        eventually(lambda log=process: f"away: {FAR} {REASON}" in log.output)


@pytest.mark.parametrize(
    ("variables", "serves_neighbours"),
    [
        ({"KVFERRY_TRUSTED_NETWORKS": "192.0.2.1, 198.51.100.0/24"}, False),
        ({"KVFERRY_SECRET": "the secret of this cluster"}, True),
    ],
)
def test_a_list_or_a_secret_decides_instead(hosts, variables, serves_neighbours):
    server = hosts.add()
    start_store(server, **variables)
    assert reads(add_far_host(hosts, server), **variables)
    assert reads(hosts.add(), **variables) == serves_neighbours
    assert "200 OK" in server.run(*CURL[:-1], "http://127.0.0.1:9003/metrics")
