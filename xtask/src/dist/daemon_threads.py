"""Exits while threads are in the extension, which crashes one that has its own unwinder."""

import logging
import threading
import time

from kvferry.engine import TransferEngine

logging.getLogger("kvferry").addHandler(logging.NullHandler())
engine = TransferEngine()
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
buffer, own_name = engine.allocate_managed_buffer(2), f"127.0.0.1:{engine.get_rpc_port()}"


def repeat() -> None:
    while True:
        engine.transfer_sync_read(own_name, buffer, buffer + 1, 1)


for _ in range(8):
    threading.Thread(target=repeat, daemon=True).start()
time.sleep(0.2)
