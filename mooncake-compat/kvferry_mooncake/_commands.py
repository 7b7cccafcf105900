"""Mooncake's commands, which `kvferry` serves with their own flags and defaults."""

import sys

from kvferry.__main__ import main


def master() -> int:
    return _run("master")


def client() -> int:
    return _run("client")


def http_metadata_server() -> int:
    return _run("metadata-server")


def transfer_engine_bench() -> int:
    return _run("bench")


def _run(program: str) -> int:
    return main(["mooncake", program, *sys.argv[1:]])
