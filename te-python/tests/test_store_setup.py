"""The forms of `setup`, its variables, and a shared engine."""

import os
import signal
import urllib.request

import pytest

from engines import start_engine
from kvferry.store import MooncakeDistributedStore, ReplicateConfig
from stores import PAGE, Cluster, open_store, start_master, value_of
from support import Memory, free_port


def settings(cluster, **others):
    place = {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE"}
    return {**place, "master_server_address": cluster.address, "device_name": "", **others}


@pytest.mark.parametrize(
    ("text", "size"), [("1mb", 1 << 20), (" 1.5 KB ", 1536), ("2k", 2048), ("3KiB", 3072), (77, 77)]
)
def test_sizes_in_a_dict_are_binary(cluster, text, size):
    store = MooncakeDistributedStore()
    assert store.setup(config=settings(cluster, local_buffer_size=text)) == 0
    assert (store.put("fits", bytes(size)), store.put("too long", bytes(size + 1))) == (0, -600)


def test_a_bad_setting_is_named_and_leaves_the_store_usable(cluster, caplog, monkeypatch):
    store = MooncakeDistributedStore()
    for name, value in [
        ("global_segment_size", "lots"),
        ("local_buffer_size", -1),
        ("local_hostname", " "),
        ("protocol", "pigeon"),
        ("engine", 7),
        ("enable_ssd_offload", "perhaps"),
    ]:
        assert store.setup(settings(cluster, **{name: value})) == -600
        assert name in caplog.messages[-1]
    for name, value in [
        ("MC_STORE_LOCAL_HOT_CACHE_SIZE", "-1"),
        ("MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD", "-1"),
        ("KVFERRY_TIMEOUT", "0"),
        ("KVFERRY_TIMEOUT", "9" * 400),
        ("KVFERRY_EXISTS_TIMEOUT", "soon"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert store.setup(settings(cluster)) == -600
        assert name in caplog.messages[-1]
    with pytest.raises(TypeError):
        store.setup("127.0.0.1", "P2PHANDSHAKE")

    assert [store.setup(settings(cluster)) for _ in range(2)] == [0, -600]
    assert store.close() == store.setup(settings(cluster, protocol="rdma")) == 0
    assert store.get("a") == value_of("a")


def test_a_setting_with_no_effect_gets_one_warning(python, cluster):
    script = """
import sys
import kvferry.store
from stores import *
for _ in range(2):
    store = open_store(sys.argv[1], enable_ssd_offload=True)
    assert store.put("k", b"x", ReplicateConfig(data_type=kvferry.store.TENSOR)) == 0
"""
    run = python(script, cluster.address)
    assert run.wait() == 0
    warned = sorted(line.partition(" has no effect")[0] for line in run.output.splitlines())
    assert warned == ["data_type", "enable_ssd_offload"]


def test_a_disk_holds_what_the_memory_cannot_and_outlives_the_store(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(32 * PAGE))
    master = start_master(spawn).expect("listening on")
    lender = {"segment": 2 * PAGE, "enable_ssd_offload": True, "ssd_offload_path": str(tmp_path)}
    keys = [f"page {nth}" for nth in range(12)]
    store = open_store(master, **lender)
    assert [store.put(key, value_of(key)) for key in keys] == [0] * len(keys)
    assert all(store.get(key) == value_of(key) for key in keys)
    assert store.close() == 0

    store = open_store(master, **lender)
    assert all(store.get(key) == value_of(key) for key in keys)
    assert store.get_offload_rpc_read_count() >= len(keys)
    assert store.close() == 0


@pytest.mark.parametrize(
    ("variable", "limit"),
    [
        ("MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE", 32 * PAGE),
        ("MOONCAKE_OFFLOAD_BUCKET_MAX_PHYSICAL_BYTES", 32 * PAGE),
        ("MOONCAKE_BUCKET_MAX_TOTAL_SIZE", 32 * PAGE),
        ("MOONCAKE_OFFLOAD_TOTAL_KEYS_LIMIT", 30),
    ],
)
def test_the_lowest_limit_on_a_disk_holds(spawn, tmp_path, monkeypatch, variable, limit):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(128 * PAGE))
    monkeypatch.setenv("MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE", "0")
    monkeypatch.setenv(variable, str(limit))
    master = start_master(spawn).expect("listening on")
    lender = {"segment": 2 * PAGE, "enable_ssd_offload": True, "ssd_offload_path": str(tmp_path)}
    keys = [f"page {nth}" for nth in range(100)]
    store = open_store(master, **lender)
    assert [store.put(key, value_of(key)) for key in keys] == [0] * len(keys)
    assert store.batch_is_exist(keys) == [0] * 68 + [1] * 32
    assert store.close() == 0
    taken = sum(it.stat().st_blocks * 512 for it in tmp_path.glob("*/*"))
    assert "KEYS" in variable or taken <= limit


@pytest.mark.parametrize("ending", ["store.close()", "os.kill(os.getpid(), 9)"])
def test_a_forked_child_does_not_keep_its_parents_disk(
    spawn, python, tmp_path, monkeypatch, ending
):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(32 * PAGE))
    master = start_master(spawn).expect("listening on")
    lender = {"segment": 2 * PAGE, "enable_ssd_offload": True, "ssd_offload_path": str(tmp_path)}
    script = f"""
import os, sys, time
from stores import *
store = open_store(sys.argv[1], **{lender!r})
for key in "abcd":
    assert store.put(key, value_of(key)) == 0
while open({str(tmp_path / "kvferry-0/journal")!r}, "rb").read().count(b"kvfJ") < 2:
    time.sleep(0.01)
if (child := os.fork()) == 0:
    os.closerange(0, 3)
    time.sleep(60)
    os._exit(0)
print("child", child, flush=True)
{ending}
"""
    parent = python(script, master)
    child = int(parent.expect("child"))
    try:
        parent.wait()
        store = open_store(master, **lender)
        assert [store.get(key) for key in "ab"] == [value_of(key) for key in "ab"]
        assert [it.name for it in tmp_path.iterdir()] == ["kvferry-0"]
        assert store.close() == 0
    finally:
        os.kill(child, signal.SIGKILL)


def test_ranks_that_share_a_metrics_port_all_start(cluster):
    port = free_port()
    ranks = [cluster.open(enable_client_http_server=True, client_http_port=port) for _ in range(2)]
    assert ranks[0].get("a") == value_of("a")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"te_transfer_bytes_total" in direct.open(f"http://127.0.0.1:{port}/metrics").read()
    assert b'"healthy"' in direct.open(f"http://127.0.0.1:{port}/health").read()

    assert [rank.close() for rank in ranks] == [0, 0]
    with pytest.raises(OSError, match="refused"):
        direct.open(f"http://127.0.0.1:{port}/metrics")


def test_mooncakes_variables_name_the_cluster_or_are_refused(spawn, tmp_path, monkeypatch, caplog):
    port = free_port()
    flags = f"--bind 127.0.0.1 --port {port} --appendonly no --save"
    spawn("redis-server", *flags.split(), "").expect("Ready to accept")
    election = f"redis://127.0.0.1:{port}"
    start_master(spawn, 0, f"--election={election}", "--cluster_id=blue").expect("listening on")
    monkeypatch.setenv("MC_STORE_CLUSTER_ID", "blue")
    assert open_store(election).health_check() == 0

    arguments = ("127.0.0.1", "P2PHANDSHAKE", PAGE, PAGE, "tcp", "", election, None, True)
    for name, value in [
        ("MC_STORE_PIN_MEMORY_MAX_BYTES", "1"),
        ("MC_RPC_TIMEOUT_MS", "soon"),
        ("MOONCAKE_OFFLOAD_ENABLE_EVICTION", "false"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert MooncakeDistributedStore().setup(*arguments, str(tmp_path)) == -600
        assert name in caplog.messages[-1]


def test_names_that_switch_a_framework_s_features_on_are_absent():
    for name in ("set_request_context", "clear_request_context"):
        assert not hasattr(MooncakeDistributedStore, name)
    assert not hasattr(ReplicateConfig(), "session_ids")
    assert "enable_egm_store_pool" not in MooncakeDistributedStore.setup.__doc__


def test_the_hot_cache_serves_a_value_without_its_donor(spawn, monkeypatch):
    cluster = Cluster(spawn, "a")
    monkeypatch.setenv("MC_STORE_LOCAL_HOT_CACHE_SIZE", "4mb")
    monkeypatch.setenv("MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD", "1")
    store = open_store(cluster.address)
    assert store.get("a") == value_of("a")
    cluster.donors["a"].freeze()
    assert store.get("a") == value_of("a")


@pytest.mark.parametrize("shift", [0, PAGE // 2])
def test_the_hot_cache_takes_nothing_from_buffers_that_overlap(spawn, monkeypatch, shift):
    cluster, memory = Cluster(spawn, "a", "b"), Memory(2 * PAGE)
    monkeypatch.setenv("MC_STORE_LOCAL_HOT_CACHE_SIZE", "4mb")
    store, addrs = open_store(cluster.address), [memory.addr, memory.addr + shift]
    for _ in range(2):
        assert store.batch_get_into(["a", "b"], addrs, [PAGE] * 2) == [PAGE] * 2
    memory.bytes[:] = bytes(2 * PAGE)
    for donor in cluster.donors.values():
        donor.freeze()
    assert store.get_batch(["a", "b"]) == [value_of("a"), value_of("b")]


def test_the_hot_cache_takes_nothing_from_one_value_s_overlapping_pieces(spawn, monkeypatch):
    cluster, memory = Cluster(spawn, "a"), Memory(PAGE // 2)
    monkeypatch.setenv("MC_STORE_LOCAL_HOT_CACHE_SIZE", "4mb")
    monkeypatch.setenv("MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD", "1")
    store = open_store(cluster.address)
    pieces = [[memory.addr] * 2], [[memory.size] * 2]
    assert store.batch_get_into_multi_buffers(["a"], *pieces) == [PAGE]
    cluster.donors["a"].freeze()
    assert store.get("a") == value_of("a")


def test_descriptors_give_the_tier_of_each_copy(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", "32mb")
    disk = {"enable_ssd_offload": True, "ssd_offload_path": str(tmp_path)}
    store, keys = Cluster(spawn).open(segment=4 * PAGE, **disk), [str(nth) for nth in range(30)]
    for key in keys:
        assert store.put(key, value_of(key)) == 0
    tiers = [
        (copy.is_memory_replica(), copy.is_disk_replica(), copy.is_local_disk_replica())
        for (copy,) in store.batch_get_replica_desc(keys).values()
    ]
    assert sorted(tiers) == [(False, False, True)] * 26 + [(True, False, False)] * 4


def test_a_shared_engine_lends_and_outlives_the_store(spawn):
    cluster, engine, memory = Cluster(spawn), start_engine(), Memory(value_of("k"))
    store = open_store(cluster.address, segment=4 * PAGE, engine=engine.get_engine())
    assert store.get_hostname() == f"127.0.0.1:{engine.get_rpc_port()}"
    assert store.register_buffer(memory.addr, PAGE) == 0
    assert store.put_from("k", memory.addr, PAGE) == 0
    assert cluster.store.get("k") == value_of("k")

    store.close()
    assert cluster.store.is_exist("k") == 0
    assert engine.register_memory(memory.addr, PAGE) == 0
    again = open_store(cluster.address, segment=4 * PAGE, engine=engine)
    assert again.unregister_buffer(memory.addr) == -600
    assert cluster.store.put("k", b"second life") == 0
    assert again.get("k") == b"second life"


def test_the_ranks_of_one_host_share_its_name_in_a_metadata_store(spawn, kvferry):
    cluster, port = Cluster(spawn, "a"), free_port()
    kvferry("metadata-server", f"--port={port}").expect("listening on")
    metadata = f"http://127.0.0.1:{port}/metadata"
    ranks = [MooncakeDistributedStore() for _ in range(3)]
    for rank, name in zip(ranks, ["127.0.0.1", "127.0.0.1", "127.0.0.1:7"], strict=True):
        assert rank.setup(name, metadata, 0, PAGE, "tcp", "", cluster.address) == 0
    assert len({rank.get_hostname() for rank in ranks}) == 3
    assert ranks[2].get_hostname() == "127.0.0.1:7"


def test_init_all_joins_the_master_of_its_host(hosts):
    host = hosts.add()
    host.kvferry("master", "--metrics_port=0").expect("listening on")
    script = """
from kvferry.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
print("gave", store.init_all("tcp", "", 1 << 20), store.put("k", b"x"), store.get_hostname())
"""
    assert host.python(script).expect("gave") == "0 0 localhost:12345"
