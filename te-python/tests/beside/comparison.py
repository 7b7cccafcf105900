"""Records what one implementation of `mooncake.store` does in the cases of a `compare_*.py`.

A case is a function `case_NAME(run)`. A file may also have `MASTER_FLAGS`. `test_comparison.py`
runs this script once for each implementation, and holds the records against each other.
"""

import importlib
import json
import os
import socket
import sys
import traceback
from pathlib import Path

from support import Process, eventually

MIB = 1 << 20
KEPT = {}


class Run:
    """What a case is given. `store` is shared by the cases of a file, and lends 128 MiB."""

    def __init__(self, name, master, is_ours, store=None):
        self.name, self.master, self.is_ours = name, master, is_ours
        self.records, self._opened = [], []
        self.store = store or self.open(global_segment_size=128 * MIB)

    def key(self, name="key"):
        return f"{self.name}/{name}"

    def open(self, **settings):
        """Another store, closed when the case ends. It lends nothing unless `settings` say so."""
        from mooncake.store import MooncakeDistributedStore

        defaults = {
            "local_hostname": "127.0.0.1",
            "metadata_server": "P2PHANDSHAKE",
            "global_segment_size": 0,
            "local_buffer_size": 32 * MIB,
            "protocol": "tcp",
            "rdma_devices": "",
            "master_server_addr": self.master,
        }
        store = MooncakeDistributedStore()
        assert store.setup(**(defaults | settings)) == 0
        self._opened.append(store)
        return store

    def keep(self, name, **settings):
        """The same, but one for all the cases of a file: Mooncake takes seconds to close each."""
        if name not in KEPT:
            self.open(**settings)
            KEPT[name] = self._opened.pop()
        return KEPT[name]

    def see(self, label, call, /, *args, **kwargs):
        """Records the call's result, or the name of its exception, and returns that."""
        outcome = _outcome(call, args, kwargs)
        self.records.append({"label": label, "seen": _plain(outcome)})
        return outcome

    def differs(self, label, call, /, *args, ours, theirs, listed, **kwargs):
        """A difference that the docs list, with the words `listed`.

        With `theirs=...` Mooncake does not make the call, as where it would crash.
        """
        record = {"label": label, "listed": listed}
        self.records.append(record)
        if theirs is ... and not self.is_ours:
            return None
        outcome = _outcome(call, args, kwargs)
        record |= {"seen": _plain(outcome), "expected": _plain(ours if self.is_ours else theirs)}
        return outcome

    def close(self):
        for store in reversed(self._opened):
            store.close()


def _outcome(call, args, kwargs):
    try:
        return call(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


def _plain(value):
    """As JSON. Of an object that is not data, only the name of its class counts."""
    match value:
        case None | bool() | str() | float():
            return value
        case int() if type(value) is int:
            return value
        case bytes() | bytearray() | memoryview():
            return repr(bytes(value))
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
    return f"<{type(value).__name__}>"


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main(topic, port, out, *cases):
    is_ours = os.environ["KVFERRY_SERVE_MOONCAKE"] == "1"
    flags = ["--rpc_address=127.0.0.1", f"--rpc_port={port}", f"--metrics_port={int(port) + 1}"]
    module = importlib.import_module(topic)
    flags += getattr(module, "MASTER_FLAGS", [])
    # Mooncake's wheel can crash this process, and its master must not stay behind.
    command = ["setpriv", "--pdeathsig=KILL", sys.executable, "-m", "mooncake.cli", *flags]
    master = Process(command, {})
    eventually(lambda: _listens(int(port)))
    shared = Run(topic, f"127.0.0.1:{port}", is_ours)
    assert type(shared.store).__module__.startswith("kvferry") == is_ours
    for case in cases:
        run = Run(case, shared.master, is_ours, shared.store)
        try:
            getattr(module, case)(run)
        except Exception:
            run.records.append({"label": "the case itself", "failed": traceback.format_exc()})
        run.close()
        Path(out, case).write_text(json.dumps(run.records))
    master.kill()
    # An orderly exit would close the stores that are left.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
