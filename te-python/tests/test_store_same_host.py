"""What `"tcp"`, the frameworks' default, means for a donor on the same host."""

import re
import urllib.request

import pytest

from stores import COMMAND, start_master
from support import free_port

SCRIPT = """
import sys
from stores import *

master, segment, port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
store = open_store(master, segment, enable_client_http_server=True, client_http_port=port)
assert store.put("key", value_of("key")) == 0 and store.get("key") == value_of("key")
print("done")
input()
"""


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(
    ("variables", "transport"), [({}, "local"), ({"MC_FORCE_TCP": "1"}, "tcp")]
)
def test_tcp_crosses_no_socket_unless_it_is_forced(spawn, python, is_own, variables, transport):
    master, port = start_master(spawn).expect("listening on"), free_port()
    if not is_own:
        spawn(*COMMAND, "node", "--capacity=32MiB", "--master", master).expect("listening on")
    python(SCRIPT, master, is_own * (32 << 20), port, **variables).expect("done")

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    moved = re.findall(
        r'te_transfer_bytes_total{transport="(\w+)",operation="(\w+)"} [1-9]', metrics
    )
    assert sorted(moved) == [(transport, "read"), (transport, "write")]
