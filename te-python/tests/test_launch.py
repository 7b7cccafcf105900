"""Mooncake's commands as its guides launch them, and the interfaces that they listen on."""

import json
import shlex

from ranks import Rank
from stores import MOONCAKE_CLIENT
from support import eventually

SCRIPTS = MOONCAKE_CLIENT.parent
GET = """
import sys, urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print("answer:", *(direct.open(url).read() for url in sys.argv[1:]))
"""


def launch(host, line):
    program, *args = shlex.split(line)
    process = host.spawn(SCRIPTS / program, *args)
    process.expect("listening on")
    return process


def listeners(host):
    lines = host.run("ss", "--no-header", "--listening", "--tcp", "--numeric").splitlines()
    return {line.split()[3] for line in lines}


def get(host, *urls):
    return host.python(GET, *urls).expect("answer:")


def test_the_servers_listen_everywhere_unless_a_file_or_a_variable_says_not_to(hosts, tmp_path):
    plain, by_file, by_variable = hosts.add(), hosts.add(), hosts.add()
    launch(plain, "mooncake_master --enable_http_metadata_server true")
    launch(plain, "mooncake_http_metadata_server --port 8081")
    assert listeners(plain) == {f"0.0.0.0:{port}" for port in (50051, 9003, 8080, 8081)}

    (tmp_path / "master.yaml").write_text("rpc_address: 127.0.0.1\nrpc_port: 50052\n")
    launch(by_file, f"mooncake_master --config_path={tmp_path}/master.yaml")
    assert listeners(by_file) == {"127.0.0.1:50052", "127.0.0.1:9003"}

    server = by_variable.spawn(SCRIPTS / "mooncake_http_metadata_server", KVFERRY_HOST="127.0.0.1")
    server.expect("listening on")
    assert listeners(by_variable) == {"127.0.0.1:8080"}

    flags = f"--host={by_variable.address} --master_server_address={plain.address}:50051"
    flags += " --global_segment_size=1MB --enable_http_server --http_port=9301"
    client = by_variable.spawn(MOONCAKE_CLIENT, *flags.split(), KVFERRY_METRICS_HOST="127.0.0.1")
    client.expect("listening on")
    assert {it for it in listeners(by_variable) if "9301" in it} == {"127.0.0.1:9301"}


def test_servers_on_a_pods_address_answer_their_probes_on_loopback_too(hosts):
    pod = hosts.add()
    launch(pod, f"mooncake_master --rpc_address {pod.address} --rpc_port 50051 --metrics_port 9003")
    assert listeners(pod) == {f"{pod.address}:50051", f"{pod.address}:9003", "127.0.0.1:9003"}
    launch(
        pod,
        f"mooncake_client --host={pod.address} --master_server_address={pod.address}:50051"
        " --global_segment_size='1 MB' --enable_http_server=true --logtostderr",
    )
    for host in ("localhost", pod.address):
        routes = ("9003/metrics/summary", "9300/health", "9300/metrics/summary")
        answers = get(pod, *(f"http://{host}:{route}" for route in routes))
        assert all(it in answers for it in ("of 1.0 MiB", '"healthy"', "Client Metrics Summary"))


def test_an_elected_master_with_no_address_is_found_by_other_hosts(hosts, tmp_path):
    store, leader, user = hosts.add(), hosts.add(), hosts.add()
    flags = f"--bind {store.address} --protected-mode no --appendonly no --save"
    store.spawn("redis-server", *flags.split(), "").expect("Ready to accept")
    election = f"redis://{store.address}:6379"
    settings = {
        "enable_ha": True,
        "ha_backend_type": "redis",
        "ha_backend_connstring": election,
        "enable_oplog": True,
        "client_live_ttl_sec": 60,
    }
    (tmp_path / "master.json").write_text(json.dumps(settings, indent="\t"))
    launch(leader, f"mooncake_master --config_path={tmp_path}/master.json")
    eventually(
        lambda: f"{leader.address}:50051" in get(user, f"http://{leader.address}:9003/leader")
    )

    rank = Rank(user)
    assert rank.setup(user.address, "P2PHANDSHAKE", election) == 0
    assert rank.put("key")
    assert rank.reads("key")


def test_the_masters_folder_gives_each_hosts_ranks_a_disk(hosts, tmp_path):
    first, second = hosts.add(), hosts.add()
    launch(first, f"mooncake_master --root_fs_dir={tmp_path} --global_file_segment_size=67108864")
    ranks = [Rank(first), Rank(second)]
    for rank in ranks:
        assert rank.setup("localhost", "P2PHANDSHAKE", f"{first.address}:50051") == 0
    # Their memory holds 32.
    keys = [f"page {nth}" for nth in range(48)]
    assert all(ranks[0].put(key) for key in keys)
    assert all(ranks[1].reads(key) for key in keys)
    folders = {it.parts[-3] for it in tmp_path.glob("mooncake_cluster/*/kvferry-0/data")}
    assert folders == {f"host-{first.name}", f"host-{second.name}"}
