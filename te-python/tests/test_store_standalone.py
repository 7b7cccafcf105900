"""`setup_dummy`: the cache lives in a node, and outlives the processes that use it."""

from pathlib import Path

from kvferry.store import MooncakeDistributedStore
from stores import MOONCAKE_CLIENT, PAGE, attached, start_master, value_of
from support import Memory, eventually, free_port

KEYS = [f"page {number}" for number in range(8)]
SECRET = "correct horse battery staple"

WRITER = """
import sys
from mooncake.store import MooncakeDistributedStore
from stores import value_of

store = MooncakeDistributedStore()
print("setup", store.setup_dummy(1 << 30, 1 << 20, sys.argv[1]))
print("put", [store.put(key, value_of(key)) for key in sys.argv[2:]])
input()
"""


def shared_memory_of(process):
    """The inode of each."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:kvferry" in line}


def test_a_node_that_lends_nothing_leads_to_the_rest_of_the_store(spawn, kvferry, master):
    flags = f"--host=127.0.0.1 --port={free_port()} --master_server_address={master}"
    node = spawn(MOONCAKE_CLIENT, *flags.split(), "--global_segment_size=0")
    lender = kvferry("node", "--capacity=8MiB", "--master", master).expect("listening on")
    store = attached(node.expect("listening on"))
    assert (store.put("key", b"value"), store.get("key")) == (0, b"value")
    assert [copy.segment for copy in store.get_replica_desc("key")] == [lender]


def test_a_second_process_maps_what_a_killed_one_put(spawn, python, kvferry, master):
    port = free_port()
    flags = f"--host=127.0.0.2 -port {port} --master_server_address={master} --threads=4"
    node = spawn(MOONCAKE_CLIENT, *flags.split(), "--global_segment_size", "32 MB")
    assert node.expect("listening on") == f"127.0.0.2:{port}"
    assert "lending 32.0 MiB" in node.output
    assert "no need for --threads" in node.output
    kvferry("node", "--capacity=64MiB", "--master", master).expect("listening on")

    writer = python(WRITER, f"127.0.0.1:{port}", *KEYS)
    assert writer.expect("put") == str([0] * len(KEYS))
    writer.kill()

    store, pool = attached(f"127.0.0.2:{port}"), Memory(len(KEYS) * PAGE)
    addrs, sizes = range(pool.addr, pool.addr + pool.size, PAGE), [PAGE] * len(KEYS)
    assert store.batch_get_into(KEYS, addrs, sizes) == sizes
    assert pool.bytes == b"".join(map(value_of, KEYS))
    copies = store.batch_get_replica_desc(KEYS).values()
    assert {copy.segment for (copy,) in copies} == {f"127.0.0.2:{port}"}

    # With the node frozen, only its memory can have answered.
    node.freeze()
    assert store.get(KEYS[0]) == value_of(KEYS[0])
    (lent,) = shared_memory_of(node.pid)
    assert lent in shared_memory_of("self")
    node.kill()
    eventually(lambda: lent not in shared_memory_of("self"))


def test_only_those_with_the_secret_learn_the_master(spawn, python, kvferry, monkeypatch, caplog):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    master = start_master(spawn).expect("listening on")
    address = kvferry("node", "--capacity=8MiB", "--master", master).expect("listening on")
    store = attached(address)
    assert store.put("key", b"value") == 0
    assert store.get("key") == b"value"

    monkeypatch.delenv("KVFERRY_SECRET")
    assert MooncakeDistributedStore().setup_dummy(0, PAGE, address) == -900
    assert "requires the cluster secret" in caplog.text


def test_a_node_without_a_secret_keeps_the_password_of_its_election(spawn, kvferry, caplog):
    port = free_port()
    flags = f"--bind 127.0.0.1 --port {port} --requirepass hunter2 --appendonly no --save"
    spawn("redis-server", *flags.split(), "").expect("Ready to accept")
    election = f"redis://:hunter2@127.0.0.1:{port}"
    flags = "--rpc_address=127.0.0.1 --rpc_port=0 --metrics_port=0"
    kvferry("master", *flags.split(), "--election", election).expect("listening on")
    address = kvferry("node", "--capacity=8MiB", "--master", election).expect("listening on")

    assert MooncakeDistributedStore().setup_dummy(0, PAGE, address) == -600
    assert "holds a password" in caplog.text
    assert "hunter2" not in caplog.text


def test_bad_arguments_give_a_code_and_leave_the_store_usable(kvferry, master, caplog, monkeypatch):
    monkeypatch.setenv("KVFERRY_START_TIMEOUT", "0")
    store = MooncakeDistributedStore()
    for arguments, code, cause in [
        ((0, PAGE, None), -600, "server_address"),
        ((0, PAGE, "a b"), -600, "not an address"),
        ((-1, PAGE, master), -600, "mem_pool_size"),
        ((0, PAGE, f"127.0.0.1:{free_port()}"), -900, "check that a node is listening"),
    ]:
        assert store.setup_dummy(*arguments) == code
        assert cause in caplog.records[-1].getMessage()
    address = kvferry("node", "--capacity=8MiB", "--master", master).expect("listening on")
    assert store.setup_dummy(mem_pool_size=0, local_buffer_size=PAGE, server_address=address) == 0
    assert store.health_check() == 0
