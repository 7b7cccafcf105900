"""A Mooncake node that obeys one line at a time.

Arguments: NAME METADATA PROTOCOL DEVICES, as `TransferEngine.initialize` takes them. Each line of
stdin is a JSON list of a method of `Node` and its arguments. Each is answered with a line that has
`answer: ` and JSON, which sets it apart from Mooncake's log.
"""

import ctypes
import json
import mmap
import sys
from pathlib import Path

from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode

OPCODES = {"read": TransferOpcode.Read, "write": TransferOpcode.Write}


class Node:
    def __init__(self, name: str, metadata: str, protocol: str, devices: str) -> None:
        self.engine = TransferEngine()
        self.regions: dict[int, mmap.mmap] = {}
        if self.engine.initialize(name, metadata, protocol, devices) != 0:
            sys.exit("Mooncake did not start")

    def port(self) -> int:
        return self.engine.get_rpc_port()

    def allocate(self, length: int) -> int:
        """Registers new zeroed memory, and returns its address."""
        region = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        if self.engine.register_memory(address, length) != 0:
            sys.exit("Mooncake did not register the memory")
        self.regions[address] = region
        return address

    # Bytes come and go through files, so that the test alone makes and judges them.
    def load(self, address: int, path: str) -> None:
        self.regions[address][:] = Path(path).read_bytes()

    def save(self, address: int, path: str) -> None:
        Path(path).write_bytes(self.regions[address])

    def transfer(
        self,
        peer: str,
        operation: str,
        requests: list[tuple[int, int, int]],
        notify: tuple[str, str] | None,
    ) -> int:
        """Each request is a local address, a remote one and a length. The notify follows them."""
        local, remote, lengths = zip(*requests, strict=True)
        attached = TransferNotify(*notify) if notify else None
        return self.engine.batch_transfer_sync(
            peer, local, remote, lengths, OPCODES[operation], attached
        )

    def first_buffer(self, peer: str) -> int:
        return self.engine.get_first_buffer_address(peer)

    def probe(self, peer: str) -> int:
        return self.engine.send_probe(peer)

    def notifies(self) -> list[tuple[str, str]]:
        return [(notify.name, notify.msg) for notify in self.engine.get_notifies()]


def answer(value: object) -> None:
    # One write, so that no log line lands in the middle.
    sys.stdout.write(f"answer: {json.dumps(value)}\n")
    sys.stdout.flush()


def main() -> None:
    node = Node(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        answer(getattr(node, method)(*arguments))


if __name__ == "__main__":
    main()
