"""Mooncake's engine reaches ours from another host, whatever ours is called."""

import pytest

from ranks import SIZE, Rank

P2P, METADATA = "P2PHANDSHAKE", "http://192.0.2.1:8080/metadata"
READER = """
import sys
from mooncake.engine import TransferEngine
from support import Memory, pattern

engine, sink = TransferEngine(), Memory(int(sys.argv[2]))
assert not type(engine).__module__.startswith("kvferry")
assert engine.initialize("192.0.2.1", sys.argv[1], "tcp", "") == 0
assert engine.register_memory(sink.addr, sink.size) == 0
for line in sys.stdin:
    session, addr, seed = line.split()
    code = engine.transfer_sync_read(session, sink.addr, int(addr), sink.size)
    print("outcome:", code, sink.bytes == pattern(seed, sink.size))
"""


@pytest.mark.parametrize(
    ("metadata", "names"),
    [
        (P2P, ["beta", "0.0.0.0", "203.0.113.1"]),
        (METADATA, ["beta", "0.0.0.0", "203.0.113.1", "localhost:7"]),
    ],
)
def test_it_reads_from_an_engine_whose_name_is_not_its_address(hosts, metadata, names):
    near, far = hosts.add(etc_hosts="192.0.2.2 beta"), hosts.add("beta", "127.0.1.1 beta")
    near.kvferry("metadata-server", "--host=0.0.0.0").expect("listening on")
    reader = near.python(READER, metadata, SIZE, KVFERRY_SERVE_MOONCAKE="0")
    for name in names:
        target = Rank(far)
        assert target.initialize(name, metadata) == 0
        port, addr = target.offer(name)
        session = f"{name if name == 'beta' else far.address}:{port}" if metadata == P2P else name
        reader.send(f"{session} {addr} {name}")
        assert reader.expect("outcome:") == "0 True"
