"""Two servers share a store: hits, the master's count of them, and faults."""

import json
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from completions import PASSAGE_BYTES, PASSAGE_TOKENS, Answer, Prompt, Server, prompt
from findings import Finding, same_tokens
from frameworks import MASTER, MASTER_PORT
from processes import HOST, Failure, Process, Stage

Start = Callable[[Stage, int], Server]

MAX_DELAY_SECONDS = 3
MAX_POINTS_APART = 5
STORE_SECONDS = 30

FIRST_TURNS = [prompt(1), prompt(2)]
SECOND_TURNS = [prompt(1), prompt(2, 3)]
AT_THE_FREEZE = [prompt(4), prompt(5), prompt(6)]
AFTER_THE_THAW = prompt(7)
AT_THE_KILL = [prompt(8), prompt(9), prompt(10)]
PROMPTS = {*FIRST_TURNS, *SECOND_TURNS, *AT_THE_FREEZE, AFTER_THE_THAW, *AT_THE_KILL}


def answers_without_a_store(stage: Stage, start: Start) -> dict[Prompt, Answer]:
    server = start(stage, 8000)
    server.wait()
    return {it: server.ask(it) for it in PROMPTS}


def start_master(stage: Stage, *flags: str) -> Process:
    master = stage.start("master", "mooncake_master", f"--rpc_address={HOST}", *flags)
    master.wait_for_port(MASTER_PORT)
    return master


def check(stage: Stage, start: Start, expected: Mapping[Prompt, Answer]) -> Iterator[Finding]:
    """The reader has never seen what the writer stored, and finds it in the writer's memory."""
    master = start_master(stage)
    writer, reader = start(stage, 8001), start(stage, 8002)
    writer.wait()
    reader.wait()

    first = [writer.ask(it) for it in FIRST_TURNS]
    _wait_for_passages(2)
    second = [reader.ask(it) for it in SECOND_TURNS]
    _wait_for_passages(3)
    answers = first + second
    yield _hits("hits on the second server", second)
    yield _hit_rate(answers)

    def signal_the_writer(number: signal.Signals) -> None:
        for process in (writer.process, *writer.sidecars):
            process.signal(number)

    answers.append(writer.ask(AFTER_THE_THAW))
    healthy = _burst(writer, AT_THE_FREEZE)
    _wait_for_passages(7)
    frozen = _burst(reader, AT_THE_FREEZE, lambda: signal_the_writer(signal.SIGSTOP))
    answers += healthy + frozen
    if frozen[-1].cached_tokens:
        raise Failure("the freeze cost no hit, so the writer was not the donor")
    yield _delay("a donor frozen", healthy, frozen)

    signal_the_writer(signal.SIGCONT)
    healthy = _burst(writer, AT_THE_KILL)
    answers.append(reader.ask(AFTER_THE_THAW))
    yield _hits("hits once it thaws", answers[-1:])

    orphaned = _burst(reader, AT_THE_KILL, master.kill)
    answers += healthy + orphaned
    yield _delay("the master killed", healthy, orphaned)
    yield same_tokens("tokens as without kvferry", answers, expected)


def _burst(
    server: Server, prompts: Sequence[Prompt], fault: Callable[[], None] = lambda: None
) -> list[Answer]:
    """One request that is under way at the fault, one right after it, and one after those."""
    during, after, last = prompts
    with ThreadPoolExecutor() as threads:
        under_way = threads.submit(server.ask, during)
        time.sleep(0.02)
        fault()
        answer = server.ask(after)
        return [under_way.result(), answer, server.ask(last)]


def _hits(check: str, answers: Sequence[Answer]) -> Finding:
    cached = [answer.cached_tokens for answer in answers]
    seen = f"{sum(cached)} of {PASSAGE_TOKENS * len(answers)} stored tokens"
    return Finding(check, seen, all(tokens == PASSAGE_TOKENS for tokens in cached))


def _hit_rate(answers: Sequence[Answer]) -> Finding:
    theirs = 100 * sum(it.cached_tokens for it in answers) / sum(len(it.prompt) for it in answers)
    ours = 100 * _totals()["blocks"]["hit_rate"]
    seen = f"{ours:.1f}%, and {theirs:.1f}% by the servers"
    return Finding("kvferry status", seen, abs(ours - theirs) <= MAX_POINTS_APART)


def _delay(check: str, healthy: Sequence[Answer], faulty: Sequence[Answer]) -> Finding:
    """`healthy` are the same requests to the other server, which had to compute them."""
    during, *after = (b.seconds - a.seconds for a, b in zip(healthy, faulty, strict=True))
    seen = f"{during:+.1f} s under way, then {after[0]:+.1f} s and {after[1]:+.1f} s"
    return Finding(check, seen, max(after) <= MAX_DELAY_SECONDS)


def _wait_for_passages(count: int) -> None:
    """Servers store in the background."""
    deadline = time.monotonic() + STORE_SECONDS
    while (stored := _totals()["put_bytes"] // PASSAGE_BYTES) < count:
        if time.monotonic() > deadline:
            raise Failure(f"the servers stored {stored} of {count} passages")
        time.sleep(0.2)


def _totals() -> Any:
    command = ["kvferry", "status", "--json", "--master", MASTER]
    return json.loads(subprocess.check_output(command))["total"]
