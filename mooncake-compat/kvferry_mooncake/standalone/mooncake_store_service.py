"""The store service: lends memory to a store, and offers that store over HTTP."""

import argparse
import dataclasses
import logging
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvferry import _native
from kvferry.store import MooncakeDistributedStore
from kvferry.store._settings import INVALID_PARAMS
from kvferry_mooncake._rest import Response, Routes

from .mooncake_config import MooncakeConfig

_RETRY_SECONDS = 1
# As many as the port lets in at a time.
_THREADS = 16


def sync_main() -> int:
    """The command `mc_store_rest_server`. It serves until SIGINT or SIGTERM."""
    parser = _parser()
    flags = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        config = _config(flags.config, flags.define)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    store = MooncakeDistributedStore()
    try:
        if code := _set_up(store, config, flags.max_wait_time):
            sys.exit(f"error: the store's setup failed with code {code}; see the log above")
        _serve(Routes(store, config.protocol).answer, flags.host, flags.port)
    except KeyboardInterrupt:
        pass
    finally:
        store.close()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mc_store_rest_server", description=__doc__)
    flag = parser.add_argument
    flag("--config", help="a JSON file of settings; by default MOONCAKE_* give them")
    flag("-D", "--define", action="append", default=[], metavar="KEY=VALUE", help="one setting")
    flag("--host", default="0.0.0.0", help="the address to listen on; by default every one")
    flag("--port", type=int, default=8080, help="the port to listen on; by default 8080")
    flag("--max-wait-time", type=float, default=60, help="seconds to keep trying the master")
    return parser


def _config(path: str | None, definitions: list[str]) -> MooncakeConfig:
    config = MooncakeConfig.from_file(path) if path else MooncakeConfig.load_from_env()
    names = [field.name for field in dataclasses.fields(config)]
    changes: dict[str, Any] = {}
    for definition in definitions:
        name, equals, changes[name] = definition.partition("=")
        if not equals or name not in names:
            raise ValueError(f"-D takes KEY=VALUE with one of {names}, not {definition!r}")
    return dataclasses.replace(config, **changes)


def _set_up(store: MooncakeDistributedStore, config: MooncakeConfig, timeout: float) -> int:
    deadline = time.monotonic() + timeout
    while (code := store.setup(dataclasses.asdict(config))) not in (0, INVALID_PARAMS):
        if time.monotonic() >= deadline:
            break
        time.sleep(_RETRY_SECONDS)
    return code


def _serve(answer: Callable[[str, str, bytes], Response], host: str, port: int) -> None:
    def respond(exchange: _native.Exchange) -> None:
        exchange.respond(*answer(exchange.method, exchange.path, exchange.body))

    try:
        listener = _native.HttpPort(host, port)
    except (OSError, OverflowError) as error:
        sys.exit(f"error: cannot listen on port {port} of {host}: {error}")
    print(f"listening on {listener.address}", file=sys.stderr)
    # Nothing waits for these threads here: closing the store is what ends their calls.
    threads = ThreadPoolExecutor(_THREADS)
    while True:
        threads.submit(respond, listener.accept())


if __name__ == "__main__":
    sys.exit(sync_main())
