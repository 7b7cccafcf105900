"""`tenant_id`, in each way that it can be given."""

from kvferry.store import MooncakeDistributedStore
from stores import MOONCAKE_CLIENT, PAGE, attached, open_store, start_master
from support import free_port


def settings(cluster, tenant):
    place = {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE"}
    return {**place, "master_server_addr": cluster.address, "tenant_id": tenant}


def test_each_tenant_sees_its_own_keys_alone(cluster):
    red, blue = cluster.open(tenant_id="red"), cluster.open(tenant_id="blue")
    assert red.put("k", b"of red") == 0
    assert (blue.is_exist("k"), blue.get("k"), blue.is_exist("a")) == (0, b"", 0)
    assert blue.put("k", b"of blue") == 0
    assert (red.get("k"), blue.get("k")) == (b"of red", b"of blue")
    assert blue.remove_all(force=True) == 1
    assert (red.get("k"), cluster.store.is_exist("a")) == (b"of red", 1)


def test_every_form_of_setup_takes_the_name_as_it_is(cluster):
    for name in ("red", "7", "default"):
        assert cluster.open(tenant_id=name).put("k", name.encode()) == 0
    store = MooncakeDistributedStore()
    place = ("127.0.0.1", "P2PHANDSHAKE", 0, PAGE, "tcp", "", cluster.address)
    assert store.setup(*place, None, False, "", "red") == 0
    assert store.get("k") == b"red"

    seen = {"red": b"red", 7: b"7", "": b"default", None: b"default"}
    for name, value in (seen | dict.fromkeys(["Red", "red ", " ", "Default"], b"")).items():
        assert store.close() == store.setup(settings(cluster, name)) == 0
        assert store.get("k") == value


def test_an_invalid_name_is_refused_with_the_reason(cluster, caplog):
    store = MooncakeDistributedStore()
    for name in ("_own", "a\nb", "x" * 257):
        assert store.setup(settings(cluster, name)) == -600
        assert "tenant_id" in caplog.messages[-1]
        assert "no control character" in caplog.messages[-1]
    assert store.setup(settings(cluster, ["red"])) == -600
    assert "tenant_id must be text" in caplog.messages[-1]


def test_those_who_attach_to_a_node_are_of_its_tenant(spawn, cluster):
    port = free_port()
    flags = f"--host=127.0.0.2 --port={port} --master_server_address={cluster.address}"
    node = spawn(MOONCAKE_CLIENT, *flags.split(), "--global_segment_size=8mb", "--tenant_id=r d")
    address = node.expect("listening on")
    assert "no effect" not in node.output

    store = attached(f"127.0.0.1:{port}")
    assert (store.put("k", b"value"), store.is_exist("a")) == (0, 0)
    assert (cluster.open(tenant_id="r d").get("k"), cluster.store.get("k")) == (b"value", b"")
    assert store.get_replica_desc("k")[0].segment == address
    assert spawn(MOONCAKE_CLIENT, *flags.split(), "--tenant_id=_own").wait() == 2


def test_a_put_past_the_quota_gives_mooncake_s_code(spawn, tmp_path, caplog):
    policy = tmp_path / "quotas.yaml"
    policy.write_text("version: 1\ntenants:\n  - name: red\n    quota: 4KB\n")
    flags = ("--enable_multi_tenants", f"--tenant_quota_connector_uri={policy}")
    master = start_master(spawn, 0, *flags).expect("listening on")
    red = open_store(master, segment=4 * PAGE, tenant_id="red")
    assert (red.put("fits", bytes(4096)), red.put("too long", bytes(4097))) == (0, -1700)
    assert open_store(master).put("k", b"value") == -1700
    assert "has no quota" in caplog.messages[-1]
