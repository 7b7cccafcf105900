"""Runs the named set-ups, or all, and prints what they show. `cargo xtask servers` calls this.

It needs a network namespace that has only loopback, since the servers and Mooncake listen on every
interface.
"""

import argparse
import functools
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import caching
import disaggregation
import frameworks
from completions import Answer, Prompt
from findings import Finding
from processes import LOGS, Failure, Stage

Setup = Callable[[Stage], Iterator[Finding]]


@functools.cache
def expected(plain: caching.Start) -> dict[Prompt, Answer]:
    with closing(Stage(f"{plain.__name__}-alone")) as stage:
        return caching.answers_without_a_store(stage, plain)


def with_a_store(start: caching.Start, plain: caching.Start) -> Setup:
    return lambda stage: caching.check(stage, start, expected(plain))


def unit_tests(file: str) -> Setup:
    def run(stage: Stage) -> Iterator[Finding]:
        tests = stage.start("tests", sys.executable, str(Path(__file__).with_name(file)))
        passed = tests.wait() == 0
        counts = (line for line in tests.log.read_text().splitlines() if line.startswith("Ran "))
        yield Finding(file, next(counts, "") if passed else f"see {tests.log}", passed)

    return run


SETUPS: dict[str, Setup] = {
    "sglang": with_a_store(frameworks.sglang_hicache, frameworks.sglang),
    "sglang-backend": unit_tests("sglang_backend.py"),
    "sglang-pd": lambda stage: disaggregation.check(stage, disaggregation.Sglang()),
    "vllm": with_a_store(frameworks.vllm_store, frameworks.vllm),
    "vllm-pd": lambda stage: disaggregation.check(stage, disaggregation.Vllm()),
    "lmcache": with_a_store(frameworks.lmcache_in_process, frameworks.vllm),
    "lmcache-mp": with_a_store(frameworks.lmcache_multi_process, frameworks.vllm),
    "lmcache-adapter": unit_tests("lmcache_adapter.py"),
}


def findings_of(name: str) -> Iterator[Finding]:
    with closing(Stage(name)) as stage:
        try:
            yield from SETUPS[name](stage)
        except Failure as failure:
            yield Finding("runs to its end", str(failure), False)


def main() -> int:
    parser = argparse.ArgumentParser(prog="cargo xtask servers")
    parser.add_argument("names", nargs="*", choices=SETUPS, metavar="NAME")
    names = dict.fromkeys(parser.parse_args().names or SETUPS)
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("this host's network can be reached from here")
    os.environ.update(frameworks.VARIABLES)
    shutil.rmtree(LOGS, ignore_errors=True)

    start, failures = time.monotonic(), 0
    for name in names:
        for finding in findings_of(name):
            print(finding.row(name), flush=True)
            failures += not finding.holds
    print(f"{failures} failed in {time.monotonic() - start:.0f} s. The logs are in {LOGS}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
