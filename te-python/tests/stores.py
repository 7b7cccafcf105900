"""Masters and donors in processes of their own, and stores that use them."""

import sys
import sysconfig
import time
from pathlib import Path

from kvferry.store import MooncakeDistributedStore, ReplicateConfig
from support import Memory, pattern

PAGE = 256 << 10
COMMAND = (sys.executable, "-m", "kvferry")
MOONCAKE_CLIENT = Path(sysconfig.get_path("scripts")) / "mooncake_client"
CANARY = b"c" * PAGE
# Long enough that a frozen process is never given up on while a test lasts.
PATIENT = {"MC_TRANSFER_TIMEOUT": "100"}


def open_store(master, segment=0, staging=1 << 20, **others):
    store = MooncakeDistributedStore()
    assert (
        store.setup("127.0.0.1", "P2PHANDSHAKE", segment, staging, "tcp", "", master, **others) == 0
    )
    return store


def attached(address):
    store = MooncakeDistributedStore()
    assert store.setup_dummy(1 << 30, 1 << 20, address) == 0
    return store


def start_master(spawn, port=0, *flags):
    return spawn(
        *COMMAND,
        "master",
        "--rpc_address=127.0.0.1",
        f"--rpc_port={port}",
        "--metrics_port=0",
        "--client_ttl=600",
        "--read_guard=100",
        *flags,
    )


def value_of(key):
    return pattern(key, PAGE)


def one(key, memory):
    """The arguments of a batch get of one key."""
    return [key], [memory.addr], [memory.size]


class Cluster:
    """A master, and for each name a donor that holds the key of that name."""

    def __init__(self, spawn, *names):
        self.master = start_master(spawn)
        self.address = self.master.expect("listening on")
        node = (*COMMAND, "node", "--protocol=tcp", "--capacity=32MiB", "--master", self.address)
        self.donors = {name: spawn(*node) for name in names}
        self.segments = {name: it.expect("listening on") for name, it in self.donors.items()}
        self.store = open_store(self.address)
        for name, segment in self.segments.items():
            assert (
                self.store.put(name, value_of(name), ReplicateConfig(preferred_segment=segment))
                == 0
            )
            # So that its reads have a link, and reach the donor even when that is frozen.
            assert self.store.get(name) == value_of(name)

    def open(self, **settings):
        return open_store(self.address, **settings)

    def check_untouched(self, name, *memories):
        """Checks that nothing lands in `memories` once the frozen donor answers again."""
        for memory in memories:
            memory.bytes[:] = CANARY
        self.donors[name].thaw()
        later = Memory(PAGE)
        assert open_store(self.address).get_into(name, later.addr, PAGE) == PAGE
        time.sleep(0.1)
        assert all(memory.bytes == CANARY for memory in memories)
