"""The settings of a store, from Mooncake's JSON file or its variables."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvferry.store._settings import _size, _tenant

DEFAULT_GLOBAL_SEGMENT_SIZE = 3200 << 20
DEFAULT_LOCAL_BUFFER_SIZE = 1 << 30

_REQUIRED = ("local_hostname", "metadata_server", "master_server_address")
_DEFAULTS = {
    "global_segment_size": DEFAULT_GLOBAL_SEGMENT_SIZE,
    "local_buffer_size": DEFAULT_LOCAL_BUFFER_SIZE,
    "protocol": "tcp",
    "device_name": "",
}
_VARIABLES = {
    "local_hostname": "MOONCAKE_LOCAL_HOSTNAME",
    "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
    "local_buffer_size": "MOONCAKE_LOCAL_BUFFER_SIZE",
    "protocol": "MOONCAKE_PROTOCOL",
    "device_name": "MOONCAKE_DEVICE",
    "master_server_address": "MOONCAKE_MASTER",
    "enable_ssd_offload": "MOONCAKE_OFFLOAD_ENABLED",
    "ssd_offload_path": "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",
    "tenant_id": "MOONCAKE_TENANT_ID",
    "enable_client_http_server": "MOONCAKE_ENABLE_CLIENT_HTTP_SERVER",
    "client_http_port": "MOONCAKE_CLIENT_HTTP_PORT",
}

_logger = logging.getLogger("kvferry")


@dataclasses.dataclass
class MooncakeConfig:
    """The arguments of `setup`. Sizes and switches may be given as text.

    A bad value raises `ValueError`.
    """

    local_hostname: str
    metadata_server: str
    global_segment_size: int
    local_buffer_size: int
    protocol: str
    device_name: str | None
    master_server_address: str
    enable_ssd_offload: bool = False
    ssd_offload_path: str = ""
    tenant_id: str = "default"
    enable_client_http_server: bool = False
    client_http_port: int = 9300

    def __post_init__(self) -> None:
        for name in (*_REQUIRED, "protocol"):
            value = getattr(self, name)
            if not (isinstance(value, str) and value.strip()):
                raise ValueError(f"{name} must be text that is not empty, not {value!r}")
        self.protocol = self.protocol.strip().lower()
        for name in ("global_segment_size", "local_buffer_size"):
            setattr(self, name, _size(name, getattr(self, name)))
        for name in ("enable_ssd_offload", "enable_client_http_server"):
            setattr(self, name, _switch(name, getattr(self, name)))
        self.ssd_offload_path, self.tenant_id = str(self.ssd_offload_path), _tenant(self.tenant_id)
        if not (port := str(self.client_http_port).strip()).isdecimal():
            raise ValueError(f"client_http_port must be a port number, not {port!r}")
        self.client_http_port = int(port)

    @staticmethod
    def from_file(file_path: str) -> MooncakeConfig:
        """Frameworks keep settings of their own in the same file, so other keys only warn."""
        try:
            given = json.loads(Path(file_path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{file_path} is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise ValueError(f"{file_path} must hold a JSON object")
        given = {name.strip().lower(): value for name, value in given.items() if value is not None}
        if unknown := sorted(given.keys() - _VARIABLES.keys()):
            _logger.warning("these keys of %s are no settings of a store: %s", file_path, unknown)
        return _config({name: given[name] for name in _VARIABLES if name in given})

    @staticmethod
    def load_from_env() -> MooncakeConfig:
        """From the file that MOONCAKE_CONFIG_PATH names, or else from the other variables."""
        if path := os.environ.get("MOONCAKE_CONFIG_PATH"):
            return MooncakeConfig.from_file(path)
        given = {name: text for name, it in _VARIABLES.items() if (text := os.environ.get(it))}
        if "master_server_address" not in given:
            raise ValueError("set MOONCAKE_CONFIG_PATH or MOONCAKE_MASTER")
        return _config({"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE"} | given)


def _config(given: Mapping[str, Any]) -> MooncakeConfig:
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"the settings lack {', '.join(missing)}")
    settings: dict[str, Any] = {**_DEFAULTS, **given}
    return MooncakeConfig(**settings)


def _switch(name: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "true", "yes", "on", "enable"):
        return True
    if text in ("", "0", "false", "no", "off", "disable"):
        return False
    raise ValueError(f"{name} must be true or false, not {value!r}")
