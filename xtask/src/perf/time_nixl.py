"""Times NIXL on the work of `kvferry bench`.

time_nixl.py read|write BLOCK_BYTES BATCH IN_FLIGHT TARGET_BYTES SECONDS

It says when it starts the clock, and its last line gives the GB/s once the bytes are checked.
Python only posts prepared requests and polls them: all work on a block is inside NIXL.
"""

import mmap
import multiprocessing
import os
import sys
import time
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
from nixl_cu12 import nixl_agent, nixl_agent_config

HUGE_PAGE = 2 << 20


@dataclass
class Work:
    is_read: bool
    block: int
    batch: int
    in_flight: int

    @property
    def span(self) -> int:
        return self.block * self.batch * self.in_flight


class Side:
    """An agent and its memory. Each word of a source holds its own index."""

    def __init__(self, name: str, size: int, is_source: bool, has_progress_thread: bool) -> None:
        # With huge pages, as the engine's memory.
        memory = mmap.mmap(-1, size + -size % HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.words = numpy.frombuffer(memory, numpy.int64)
        self.words[:] = numpy.arange(len(self.words)) if is_source else -1
        self.base: int = self.words.ctypes.data
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=has_progress_thread))
        self.agent.register_memory([(self.base, size, 0, "")], "DRAM")

    def holds_source(self, size: int) -> bool:
        count = size // self.words.itemsize
        return bool(numpy.array_equal(self.words[:count], numpy.arange(count)))


def take_half_of_the_cores(half: int) -> None:
    """Both sides spin, and are several times slower while the kernel leaves them on one core."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[half::2] or cores)


def serve(work: Work, size: int, pipe: Connection, other_end: Connection) -> None:
    # So that the pipe closes, and this process ends, when the initiator does.
    other_end.close()
    take_half_of_the_cores(0)
    target = Side("target", size, is_source=work.is_read, has_progress_thread=True)
    pipe.send((target.agent.get_agent_metadata(), target.base))
    pipe.recv()
    pipe.send(target.holds_source(work.span))


def prepare(work: Work, initiator: Side, target: str, target_base: int) -> list[Any]:
    """The batches take the blocks in turns, so none has neighbours that NIXL could merge."""
    agent, offsets = initiator.agent, range(0, work.span, work.block)
    local, remote = (
        agent.prep_xfer_dlist(name, [(base + at, work.block, 0) for at in offsets], "DRAM")
        for name, base in [("NIXL_INIT_AGENT", initiator.base), (target, target_base)]
    )
    operation, indices = "READ" if work.is_read else "WRITE", list(range(len(offsets)))
    batches = (indices[first :: work.in_flight] for first in range(work.in_flight))
    return [agent.make_prepped_xfer(operation, local, it, remote, it) for it in batches]


def repeat(agent: Any, requests: list[Any], seconds: float) -> int:
    """Keeps every request in flight for that long, and counts those that ended."""
    end, ended = time.perf_counter() + seconds, 0
    posted = deque((request, agent.transfer(request)) for request in requests)
    while posted:
        request, state = posted.popleft()
        if state == "PROC":
            posted.append((request, agent.check_xfer_state(request)))
            continue
        if state != "DONE":
            raise SystemExit("a transfer failed")
        ended += 1
        if time.perf_counter() < end:
            posted.append((request, agent.transfer(request)))
    return ended


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def main(work: Work, target_bytes: int, seconds: float) -> None:
    context = multiprocessing.get_context("fork")
    pipe, far_end = context.Pipe()
    context.Process(target=serve, args=(work, target_bytes, far_end, pipe), daemon=True).start()
    far_end.close()
    take_half_of_the_cores(1)
    # Polling makes the progress here, and a thread for that would only contend with it.
    initiator = Side("initiator", work.span, is_source=not work.is_read, has_progress_thread=False)
    metadata, target_base = pipe.recv()
    requests = prepare(work, initiator, initiator.agent.add_remote_agent(metadata), target_base)
    repeat(initiator.agent, requests, 0)

    print("timing", flush=True)
    carried, began = loopback_bytes(), time.perf_counter()
    moved = repeat(initiator.agent, requests, seconds) * work.batch * work.block
    elapsed, carried = time.perf_counter() - began, loopback_bytes() - carried

    if carried < moved:
        raise SystemExit(f"only {carried} of {moved} bytes went through the network")
    pipe.send("check")
    if not (initiator.holds_source(work.span) and pipe.recv()):
        raise SystemExit("the bytes arrived changed")
    print(f"moved {moved / elapsed / 1e9} GB/s", flush=True)


if __name__ == "__main__":
    block, batch, in_flight, target_bytes, seconds = map(int, sys.argv[2:])
    main(Work(sys.argv[1] == "read", block, batch, in_flight), target_bytes, seconds)
