"""The store service and its settings, as they are where Mooncake is not installed."""

import json
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from mooncake.mooncake_config import MooncakeConfig

import rest
from stores import open_store, start_master

MODULE = (sys.executable, "-m", "mooncake.mooncake_store_service")
SCRIPT = (Path(sysconfig.get_path("scripts")) / "mc_store_rest_server",)
LOOPBACK = ("--host", "127.0.0.1")
FILE = {
    "local_hostname": "node",
    "metadata_server": "P2PHANDSHAKE",
    "master_server_address": "master:50051",
    "global_segment_size": "1.5GB",
    "protocol": "RDMA",
    "enable_ssd_offload": "false",
    "tenant_id": 7,
}


def test_the_routes_reach_the_store(spawn, master):
    service = rest.Service(spawn, MODULE + LOOPBACK, master)
    rest.check_objects(service)
    rest.check_mounts(service)


def test_a_bad_request_is_told_why_and_changes_nothing(spawn, master, tmp_path):
    ask = rest.Service(spawn, SCRIPT + LOOPBACK, master).ask
    precious = tmp_path / "precious"
    precious.write_bytes(b"p" * rest.MIB)
    for words, (status, reply) in {
        "not JSON": ask("PUT", "put", b"{"),
        "JSON object": ask("PUT", "put", b"[]"),
        "value must be given, as str": ask("PUT", "put", key="a", value=1),
        "may be empty": ask("PUT", "put", key="a", value=""),
        "UTF-8": ask("GET", "get/%ff"),
        "from 0 to 3600": ask("POST", "unmount", segment_ids="a", grace_period_seconds=-1),
        "must lie in /dev/shm": ask(
            "POST", "reconfigure", mode="decode", path=f"/dev/shm/../..{precious}", size=rest.MIB
        ),
    }.items():
        assert status == 400 and words in reply["error"]
    assert ask("GET", "exist/a") == (200, {"exists": False})


def test_a_cluster_secret_guards_the_routes(spawn, monkeypatch):
    secret = "sixteen bytes or more"
    monkeypatch.setenv("KVFERRY_SECRET", secret)
    service = rest.Service(spawn, SCRIPT + LOOPBACK, start_master(spawn).expect("listening on"))
    assert service.ask("DELETE", "remove_all")[0] == 401
    url = f"http://127.0.0.1:{service.port}/api/exist/a"
    curl = ["curl", "--silent", "--noproxy", "*", "--digest", "--user", f"any:{secret}", url]
    assert json.loads(subprocess.check_output(curl)) == {"exists": False}


def test_a_service_that_is_stopped_hands_its_objects_over(spawn, master):
    service = rest.Service(spawn, MODULE + LOOPBACK, master)
    assert service.ask("PUT", "put", key="a", value="kept")[0] == 200
    heir = open_store(master, segment=16 << 20)
    service.process.signal(signal.SIGTERM)
    assert service.process.wait() == 0, service.process.output
    assert heir.get("a") == b"kept"


def test_other_hosts_use_a_service_that_started_before_its_master(hosts):
    first, second = hosts.add(), hosts.add()
    master = f"{first.address}:50051"
    sizes = ["-Dglobal_segment_size=16mb", "-Dlocal_buffer_size=0"]
    service = second.spawn(*MODULE, "--port", 8088, *sizes, MOONCAKE_MASTER=master)
    first.spawn(sys.executable, "-m", "mooncake.cli")
    service.expect("listening on 0.0.0.0:8088")
    script = """
import sys, stores
store = stores.MooncakeDistributedStore()
assert store.setup("localhost", "P2PHANDSHAKE", 0, 1 << 20, "tcp", "", sys.argv[1]) == 0
print("result", store.put("a", b"value"), store.get("a"))
"""
    assert first.python(script, master).expect("result") == "0 b'value'"
    url = f"http://{second.address}:8088/api/exist/a"
    assert json.loads(first.run("curl", "--silent", "--noproxy", "*", url)) == {"exists": True}


@pytest.mark.parametrize(
    "flags, words",
    [
        ([], "set MOONCAKE_CONFIG_PATH or MOONCAKE_MASTER"),
        (["--config", "{file}", "-Dglobal_size=1"], "not 'global_size=1'"),
        (["--config", "{file}", "-Dlocal_buffer_size=lots"], "local_buffer_size must be a size"),
        (["--config", "{file}.absent"], "No such file"),
    ],
)
def test_a_bad_setting_is_named(spawn, tmp_path, flags, words):
    file = tmp_path / "store.json"
    file.write_text(json.dumps(FILE))
    service = spawn(*SCRIPT, *(flag.format(file=file) for flag in flags))
    assert service.wait() == 2
    assert words in service.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_settings_however_it_was_saved(tmp_path, encoding, monkeypatch):
    file = tmp_path / "store.json"
    file.write_text(json.dumps(FILE, indent=1) + "\n\n", encoding, newline="\r\n")
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file))
    assert MooncakeConfig.load_from_env() == MooncakeConfig(
        "node", "P2PHANDSHAKE", 3 << 29, 1 << 30, "rdma", "", "master:50051", tenant_id="7"
    )


@pytest.mark.parametrize("name", ["tenant_id", "client_http_port"])
@pytest.mark.parametrize("value", [True, [7], 7.5])
def test_a_value_of_another_kind_is_refused(tmp_path, name, value):
    file = tmp_path / "store.json"
    file.write_text(json.dumps(FILE | {name: value}))
    with pytest.raises(ValueError, match=name):
        MooncakeConfig.from_file(file)
