"""A process on a `Host` that has a store and an engine, and evaluates what it is asked."""

import ast
import sys

from kvferry.engine import TransferEngine
from kvferry.store import MooncakeDistributedStore, ReplicateConfig
from support import Memory, pattern

SIZE = 64 << 10


class Rank:
    """`rank.put("key")` calls the method of `Local` over there, and returns its result."""

    def __init__(self, host, **variables):
        self.process = host.spawn(sys.executable, "-u", __file__, **variables)

    def begin(self, method, *args):
        self.process.send(repr((method, args)))

    def result(self):
        return ast.literal_eval(self.process.expect("result: "))

    def __getattr__(self, method):
        def call(*args):
            self.begin(method, *args)
            return self.result()

        return call


class Local:
    def __init__(self):
        self.store, self.engine, self.memory = MooncakeDistributedStore(), TransferEngine(), None

    def setup(self, name, metadata, master, lent=16 * SIZE, shares_engine=False):
        engine = self.engine if shares_engine else None
        return self.store.setup(name, metadata, lent, SIZE, "tcp", "", master, engine)

    def attach(self, node):
        return self.store.setup_dummy(0, SIZE, node)

    def hostname(self):
        return self.store.get_hostname()

    def put(self, key, preferred=""):
        config = ReplicateConfig(preferred_segment=preferred)
        assert self.store.put(key, pattern(key, SIZE), config) == 0
        return self.segments(key)

    def segments(self, key):
        return [copy.segment for copy in self.store.get_replica_desc(key)]

    def move(self, key, source, target):
        return self.store.create_move_task(key, source, target)[1]

    def reads(self, key):
        return self.store.get(key) == pattern(key, SIZE)

    def initialize(self, name, metadata):
        return self.engine.initialize(name, metadata, "tcp", "")

    def offer(self, seed):
        """Returns the engine's port, and the address of the pattern `seed`."""
        self.memory = Memory(pattern(seed, SIZE))
        assert self.engine.register_memory(self.memory.addr, SIZE) == 0
        return self.engine.get_rpc_port(), self.memory.addr

    def fetches(self, peer, addr, seed):
        sink = Memory(SIZE)
        code = self.engine.transfer_sync_read(peer, sink.addr, addr, SIZE)
        return code == 0 and sink.bytes == pattern(seed, SIZE)


if __name__ == "__main__":
    local = Local()
    for line in sys.stdin:
        method, args = ast.literal_eval(line)
        # In one write, lest a line of the log land inside it.
        sys.stdout.write(f"result: {getattr(local, method)(*args)!r}\n")
