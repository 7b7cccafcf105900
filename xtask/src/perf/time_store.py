"""Times a module that has Mooncake's store interface: time_store.py MODULE MASTER.

The batches are shaped like SGLang's. Another process lends all the memory, so every byte crosses
the network. The last line of output is the report, as JSON.
"""

import ctypes
import importlib
import json
import mmap
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

KIB = 1 << 10
MIB = 1 << 20
SECONDS = 1.5
# Pages in a batch, and KiB in a page.
BATCHES = [(32, 4), (256, 20), (128, 1280)]
# Between pages, since a prompt's are not neighbours in a framework's pool.
GAP = 4 * KIB
POOL_BYTES = 192 * MIB


class Pool:
    """Registered memory, as a framework's host pool is."""

    def __init__(self, store: Any) -> None:
        self.memory = mmap.mmap(-1, POOL_BYTES, flags=mmap.MAP_PRIVATE)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        check(store.register_buffer(self.base, POOL_BYTES), 0)

    def addresses(self, count: int, size: int) -> list[int]:
        return [self.base + page * (size + GAP) for page in range(count)]


def check(got: object, wanted: object) -> None:
    if got != wanted:
        raise SystemExit(f"expected {wanted!r:.100}, but got {got!r:.100}")


def open_store(module: str, master: str, lent_bytes: int) -> Any:
    store = importlib.import_module(module).MooncakeDistributedStore()
    check(store.setup("127.0.0.1", "P2PHANDSHAKE", lent_bytes, 16 * MIB, "tcp", "", master), 0)
    return store


def lend(module: str, master: str, joined: Event) -> None:
    store = open_store(module, master, 1024 * MIB)
    joined.set()
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    store.close()


def busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def timed(
    call: Callable[[], object],
    wanted: object,
    amount: float,
    prepare: Callable[[], object] = lambda: None,
    average: Callable[[list[float]], float] = statistics.fmean,
) -> dict[str, float]:
    """The rate at which calls move `amount` each. The first is a warm-up."""
    times: list[float] = []
    busy, began = busy_seconds(), time.perf_counter()
    while len(times) < 3 or time.perf_counter() < began + SECONDS:
        prepare()
        asked = time.perf_counter()
        got = call()
        times.append(time.perf_counter() - asked)
        check(got, wanted)
    cores = (busy_seconds() - busy) / (time.perf_counter() - began)
    return {"rate": amount / average(times[1:]), "busy_cores": cores}


def time_batch(store: Any, source: Pool, sink: Pool, count: int, kib: int) -> dict[str, object]:
    size = kib * KIB
    keys, sizes = [f"model_{page:064x}_0_k" for page in range(count)], [size] * count
    values, targets = source.addresses(count, size), sink.addresses(count, size)
    gigabytes = count * size / 1e9
    sink.memory[:] = bytes(POOL_BYTES)

    report: dict[str, object] = {}
    report[f"put {count} x {kib} KiB"] = timed(
        lambda: store.batch_put_from(keys, values, sizes),
        [0] * count,
        gigabytes,
        prepare=lambda: store.remove_all(force=True),
    )
    report[f"get {count} x {kib} KiB"] = timed(
        lambda: store.batch_get_into(keys, targets, sizes), sizes, gigabytes
    )
    for value, target in zip(values, targets, strict=True):
        check(ctypes.string_at(target, size), ctypes.string_at(value, size))

    if count == 256:
        report["exists of 256"] = timed(lambda: store.batch_is_exist(keys), [1] * count, count)
    if kib == 4:
        report["get 1 x 4 KiB"] = timed(
            lambda: store.get_into(keys[0], targets[0], size), size, 1, average=statistics.median
        )
    return report


def main(module: str, master: str) -> None:
    context = multiprocessing.get_context("spawn")
    joined = context.Event()
    donor = context.Process(target=lend, args=(module, master, joined))
    donor.start()
    try:
        check(joined.wait(60), True)
        store = open_store(module, master, 0)
        source, sink = Pool(store), Pool(store)
        source.memory[:] = os.urandom(POOL_BYTES)
        report: dict[str, object] = {}
        for count, kib in BATCHES:
            report |= time_batch(store, source, sink, count, kib)
        store.close()
    finally:
        donor.kill()
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
