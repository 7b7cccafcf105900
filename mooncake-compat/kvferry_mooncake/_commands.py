"""Mooncake's commands. Its servers listen on every interface, unless a later flag says not to."""

import sys

from kvferry.__main__ import main
from kvferry_mooncake._client import node_flags


def master() -> int:
    everywhere = ["--rpc_address=0.0.0.0", "--http_metadata_server_host=0.0.0.0"]
    return main(["master", *everywhere, *sys.argv[1:]])


def client() -> int:
    return main(["node", *node_flags(sys.argv[1:])])


def http_metadata_server() -> int:
    return main(["metadata-server", "--host=0.0.0.0", *sys.argv[1:]])


def transfer_engine_bench() -> int:
    return main(["bench", *sys.argv[1:]])
