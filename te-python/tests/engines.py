"""Engines for the tests: one in this process, and a target in another."""

import hashlib
import sys

from kvferry.engine import TransferEngine
from support import Memory, pattern

SIZE = 4 << 20
TARGET_SEED = 7


def start_engine(name="127.0.0.1", metadata="P2PHANDSHAKE", devices=""):
    engine = TransferEngine()
    assert engine.initialize(name, metadata, "rdma,tcp" if devices else "tcp", devices) == 0
    return engine


def name_of(engine):
    return f"127.0.0.1:{engine.get_rpc_port()}"


def registered(engine, content):
    memory = Memory(content)
    assert engine.register_memory(memory.addr, memory.size) == 0
    return memory


def digest(content):
    return hashlib.sha256(content).hexdigest()


class Target:
    """A process that offers `SIZE` bytes of the pattern `TARGET_SEED`."""

    def __init__(self, spawn, name="127.0.0.1", metadata="P2PHANDSHAKE", devices=""):
        self.process = spawn(sys.executable, "-u", __file__, name, metadata, devices)
        address, addr = self.process.expect("offering ").split()
        self.name = address if metadata == "P2PHANDSHAKE" else name
        self.addr = int(addr)

    def holds(self, offset, content):
        self.process.send(f"{offset} {len(content)}")
        return self.process.expect("digest ") == digest(content)


def _serve(*settings):
    engine = start_engine(*settings)
    memory = registered(engine, pattern(TARGET_SEED, SIZE))
    print("offering", name_of(engine), memory.addr)
    for line in sys.stdin:
        offset, size = map(int, line.split())
        print("digest", digest(memory.bytes[offset : offset + size]))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
