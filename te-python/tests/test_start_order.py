"""What starts before its servers waits for them, for a time, and can be interrupted."""

import signal

import pytest

from ranks import Rank
from stores import MOONCAKE_CLIENT

MASTER = "192.0.2.1:50051"


def test_all_may_start_before_the_master_and_its_metadata_server(hosts):
    first, second = hosts.add(), hosts.add()
    metadata = "http://192.0.2.1:8080/metadata"
    flags = [f"--master_server_address={MASTER}", f"--metadata_server={metadata}"]
    node = second.spawn(MOONCAKE_CLIENT, *flags, "--global_segment_size=1mb")
    attached, rank = Rank(second), Rank(first)
    attached.begin("attach", "127.0.0.1:50052")
    rank.begin("setup", "localhost", "P2PHANDSHAKE", "127.0.0.1:50051")
    attached.process.expect("waiting up to 60s for the node at 127.0.0.1:50052")
    rank.process.expect("waiting up to 60s for the master at 127.0.0.1:50051")
    node.expect(f"waiting up to 60s for the metadata store {metadata}")

    first.kvferry("master", "--rpc_address=0.0.0.0", "--metrics_port=0")
    assert rank.result() == 0
    first.kvferry("metadata-server", "--host=0.0.0.0")
    assert attached.result() == 0
    rank.put("key", rank.hostname())
    assert attached.reads("key")


@pytest.mark.parametrize("kind", ["redis", "etcd"])
def test_all_may_start_before_the_store_of_the_election_and_the_names(hosts, tmp_path, kind):
    first, second = hosts.add(), hosts.add()
    url, http = f"{kind}://192.0.2.1:2379", "http://192.0.2.1:2379"
    first.kvferry("master", "--rpc_address=0.0.0.0", "--leader_lease=500ms", "--election", url)
    node = second.kvferry("node", "--capacity=1MiB", "--master", url, "--metadata_server", url)
    node.expect("waiting up to")
    servers = {
        "redis": f"redis-server --port 2379 --protected-mode no --dir {tmp_path}",
        "etcd": f"etcd --listen-client-urls {http} --advertise-client-urls {http} "
        f"--data-dir {tmp_path} --heartbeat-interval 10 --election-timeout 100",
    }
    first.spawn(*servers[kind].split())
    assert node.expect("listening on").startswith(f"{second.address}:")


def test_a_wait_ends_at_its_limit_or_at_an_interrupt(hosts):
    host = hosts.add()
    hasty, patient = Rank(host, KVFERRY_START_TIMEOUT="200ms"), Rank(host)
    node = host.kvferry("node", "--master", MASTER)
    patient.begin("setup", "localhost", "P2PHANDSHAKE", MASTER)
    assert hasty.setup("localhost", "P2PHANDSHAKE", MASTER) == -900
    assert hasty.initialize("localhost", "redis://192.0.2.1") == -1
    assert f"cannot reach the master at {MASTER}" in hasty.process.output
    for process in (node, patient.process):
        process.expect("waiting up to")
        process.signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
