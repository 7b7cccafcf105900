"""The forms of `setup`. The extension module reads its settings as text."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from kvferry import _native
from kvferry.engine import TransferEngine

INVALID_PARAMS = -600

_DICT_DEFAULTS = {
    "global_segment_size": "16mb",
    "local_buffer_size": "16mb",
    "protocol": "tcp",
    "rdma_devices": "",
    "master_server_addr": "127.0.0.1:50051",
}
# LMCache's names, which Mooncake's own win over.
_DICT_ALIASES = {"master_server_address": "master_server_addr", "device_name": "rdma_devices"}

_logger = logging.getLogger("kvferry")


def setup(store: _native.Store, given: dict[str, Any], node: str | None = None) -> int:
    engine = given.pop("engine", None)
    try:
        if not isinstance(engine, TransferEngine | None):
            raise ValueError(f"engine is a {type(engine)}, not a kvferry.engine.TransferEngine")
        given["tenant_id"] = _tenant(given.get("tenant_id"))
    except ValueError as error:
        _logger.error("setup returns %d: %s", INVALID_PARAMS, error)
        return INVALID_PARAMS
    arguments = {str(name): text(value) for name, value in given.items()}
    return store._open((arguments, engine, node, _lmcache_timeout()))


def from_arguments(
    local_hostname: str,
    metadata_server: str,
    global_segment_size: int,
    local_buffer_size: int,
    protocol: str,
    rdma_devices: str,
    master_server_addr: str,
    engine: object = None,
    enable_ssd_offload: bool = False,
    ssd_offload_path: str = "",
    tenant_id: str = "default",
    enable_client_http_server: bool = False,
    client_http_port: int = 9300,
) -> dict[str, Any]:
    return locals()


def from_dict(config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError("setup takes one dict, or at least seven arguments")
    given = {name: it for name, it in config.items() if text(it).strip() or name == "tenant_id"}
    aliased = {name: given[alias] for alias, name in _DICT_ALIASES.items() if alias in given}
    return _DICT_DEFAULTS | aliased | given


def _lmcache_timeout() -> timedelta | None:
    """Under LMCache's in-process connector, no call may wait out an outage.

    It reuses a put's buffer after 1 s, even if the put has not returned, which would then store
    another chunk's bytes. And its gets hold up every request of the server.
    """
    is_loaded = any(name.endswith(".mooncakestore_connector") for name in list(sys.modules))
    return timedelta(milliseconds=750) if is_loaded else None


def text(value: object) -> str:
    return "" if value is None else str(value)


def _tenant(name: object) -> str:
    """A file of settings may give a number."""
    if not isinstance(name, str | int | None) or isinstance(name, bool):
        raise ValueError(f"tenant_id must be text, not {name!r}")
    return text(name)


def _size(name: str, value: object) -> int:
    if (size := _native.parse_size(text(value))) is None:
        raise ValueError(f"{name} must be a size such as 4096, 16mb or 1.5gb, not {value!r}")
    return size
