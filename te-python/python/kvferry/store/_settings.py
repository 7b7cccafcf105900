"""From Mooncake's settings of a store and of a put to those of the extension module."""

from __future__ import annotations

import dataclasses
import enum
import logging
import operator
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from fractions import Fraction
from typing import Any, NamedTuple

from kvferry import _native
from kvferry.engine import TransferEngine

INVALID_PARAMS = -600
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(?:i?b)?|b)?", re.ASCII | re.IGNORECASE)
_TIME = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|min|h|)", re.ASCII | re.IGNORECASE)
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_TIME = timedelta(days=1)
_ON = ("1", "true", "yes", "on")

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
_warned: set[str] = set()


class ObjectDataType(enum.IntEnum):
    """What an object holds. The store treats all alike."""

    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


class SoftPinAction(enum.IntEnum):
    """Whether an object is evicted last. PRESERVE keeps the pin of a value that is replaced."""

    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


@dataclasses.dataclass(slots=True, kw_only=True)
class ReplicateConfig:
    """How a put places and keeps its objects. A value of the wrong type raises TypeError."""

    replica_num: int = 1
    preferred_segment: str = ""
    preferred_segments: list[str] = dataclasses.field(default_factory=list)
    group_ids: list[str] | None = None
    with_hard_pin: bool = False
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    soft_pin_ttl_ms: int | None = None
    data_type: ObjectDataType = ObjectDataType.UNKNOWN
    prefer_alloc_in_same_node: bool = False
    dfs_replica_num: int = 0
    nof_replica_num: int = 0
    preferred_nof_segments: list[str] = dataclasses.field(default_factory=list)

    def __setattr__(self, name: str, value: object) -> None:
        try:
            object.__setattr__(self, name, _FIELDS[name](value) if name in _FIELDS else value)
        except TypeError as error:
            raise TypeError(f"{name} cannot be {value!r}: {error}") from None


def whole_number(value: Any) -> int:
    if (number := operator.index(value)) < 0:
        raise TypeError(f"{number} is negative")
    return number


def _flag(value: object) -> bool:
    if not hasattr(value, "__bool__"):
        raise TypeError("it takes True or False")
    return bool(value)


def _instance(*kinds: type) -> Callable[[object], object]:
    def check(value: object) -> object:
        if not isinstance(value, kinds):
            raise TypeError(f"it takes a {kinds[0].__name__}")
        return value

    return check


def _names(value: Any) -> list[object]:
    if isinstance(value, str | bytes):
        raise TypeError("it takes a list")
    return list(map(_instance(str, bytes), value))


_FIELDS: dict[str, Callable[[Any], object]] = {
    "replica_num": whole_number,
    "preferred_segment": _instance(str),
    "preferred_segments": _names,
    "group_ids": lambda ids: None if ids is None else _names(ids),
    "with_hard_pin": _flag,
    "soft_pin_action": _instance(SoftPinAction),
    "soft_pin_ttl_ms": lambda ms: None if ms is None else whole_number(ms),
    "data_type": _instance(ObjectDataType),
    "prefer_alloc_in_same_node": _flag,
    "dfs_replica_num": whole_number,
    "nof_replica_num": whole_number,
    "preferred_nof_segments": _names,
}


class PutSettings(NamedTuple):
    replace: bool
    replicas: int = 1
    hard_pin: bool = False
    soft_pin: bool | None = None
    soft_pin_ms: int | None = None
    prefer: Sequence[str] = ()
    same_node: bool = False
    groups: Sequence[str] | None = None
    refusal: str | None = None


class Settings(NamedTuple):
    local_hostname: str
    metadata_server: str
    global_segment_size: int
    local_buffer_size: int
    protocol: str
    rdma_devices: str
    master_server_addr: str
    engine: TransferEngine | None
    hot_cache_bytes: int | None
    hot_cache_admit_after: int | None
    enable_ssd_offload: bool
    ssd_offload_path: str | None
    hand_over_timeout: timedelta
    metrics_port: int | None
    tenant_id: str
    timeout: timedelta | None
    exists_timeout: timedelta | None
    name_ports: tuple[int, int]
    node_address: str | None = None


class _BadSetting(ValueError):
    pass


def put_options(config: ReplicateConfig | None, replace: bool = False) -> PutSettings:
    if config is None:
        return PutSettings(replace)
    action = config.soft_pin_action
    if config.data_type != ObjectDataType.UNKNOWN:
        _warn_once("data_type", "all objects are stored alike")
    return PutSettings(
        replace,
        replicas=config.replica_num,
        hard_pin=config.with_hard_pin,
        soft_pin=None if action == SoftPinAction.PRESERVE else action == SoftPinAction.ENABLE,
        soft_pin_ms=config.soft_pin_ttl_ms,
        prefer=[name for name in (config.preferred_segment, *config.preferred_segments) if name],
        same_node=config.prefer_alloc_in_same_node,
        groups=config.group_ids,
        refusal=_refusal(config),
    )


def _refusal(config: ReplicateConfig) -> str | None:
    if config.soft_pin_ttl_ms is not None and config.soft_pin_action != SoftPinAction.ENABLE:
        return "soft_pin_ttl_ms needs a soft_pin_action of ENABLE"
    if config.dfs_replica_num or config.nof_replica_num:
        return (
            "dfs_replica_num and nof_replica_num must be 0, since there are no such copies; "
            "raise replica_num, or give the donors a disk"
        )
    return None


def setup(store: _native.Store, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    is_dict = "config" in kwargs or (len(args) == 1 and not kwargs)
    given = (_from_dict if is_dict else _from_arguments)(*args, **kwargs)
    try:
        settings = _settings(given)
    except _BadSetting as error:
        _logger.error("setup returns %d: %s", INVALID_PARAMS, error)
        return INVALID_PARAMS
    return store.open(settings)


def setup_dummy(
    store: _native.Store, mem_pool_size: int, local_buffer_size: int, server_address: str
) -> int:
    own = _from_arguments("127.0.0.1", "P2PHANDSHAKE", 0, local_buffer_size, "auto", "", "")
    try:
        _size("mem_pool_size", mem_pool_size)
        settings = _settings(own)._replace(node_address=_text(server_address))
    except _BadSetting as error:
        _logger.error("setup_dummy returns %d: %s", INVALID_PARAMS, error)
        return INVALID_PARAMS
    return store.open(settings)


def _from_arguments(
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


def _from_dict(config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError("setup takes one dict, or at least seven arguments")
    given = {name: value for name, value in config.items() if _text(value) or name == "tenant_id"}
    aliased = {name: given[alias] for alias, name in _DICT_ALIASES.items() if alias in given}
    return _DICT_DEFAULTS | aliased | given


def _settings(given: dict[str, Any]) -> Settings:
    engine = given.get("engine")
    if not isinstance(engine, TransferEngine | None):
        raise _BadSetting(f"engine is a {type(engine)}, not a kvferry.engine.TransferEngine")
    for name in ("local_hostname", "metadata_server"):
        if engine is None and name not in given:
            raise _BadSetting(f"{name} is missing")
    if "ipc_socket_path" in given:
        _warn_once("ipc_socket_path", "setup_dummy attaches to mooncake_client")
    return Settings(
        local_hostname=_text(given.get("local_hostname")),
        metadata_server=_text(given.get("metadata_server")),
        global_segment_size=_size("global_segment_size", given["global_segment_size"]),
        local_buffer_size=_size("local_buffer_size", given["local_buffer_size"]),
        protocol=_text(given["protocol"]),
        rdma_devices=_text(given["rdma_devices"]) or _variable("MC_MS_FILTERS"),
        master_server_addr=_master(_text(given["master_server_addr"])),
        engine=engine,
        hot_cache_bytes=_size_variable("MC_STORE_LOCAL_HOT_CACHE_SIZE"),
        hot_cache_admit_after=_count_variable("MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD"),
        enable_ssd_offload=_has_disk(given),
        ssd_offload_path=_text(given.get("ssd_offload_path")) or None,
        hand_over_timeout=_hand_over_variable(),
        metrics_port=_metrics_port(given),
        tenant_id=_tenant(given.get("tenant_id")),
        timeout=_timeout_variable("KVFERRY_TIMEOUT") or _rpc_timeout() or _lmcache_timeout(),
        exists_timeout=_timeout_variable("KVFERRY_EXISTS_TIMEOUT"),
        name_ports=_name_ports(),
    )


def _name_ports() -> tuple[int, int]:
    names = "MC_STORE_CLIENT_MIN_PORT", "MC_STORE_CLIENT_MAX_PORT"
    least, most = _count_variable(names[0]) or 12300, _count_variable(names[1]) or 14300
    if not least <= most < 1 << 16:
        raise _BadSetting(f"{' and '.join(names)} give no range of ports: {least} to {most}")
    return least, most


def _master(address: str) -> str:
    """The address, in the cluster that Mooncake's variable names unless it names one itself."""
    cluster = _variable("MC_STORE_CLUSTER_ID")
    is_open = "://" in address and "?cluster=" not in address
    return f"{address}?cluster={cluster}" if cluster and is_open else address


def _has_disk(given: dict[str, Any]) -> bool:
    if not _switch("enable_ssd_offload", given):
        if _text(given.get("ssd_offload_path")):
            _warn_once("ssd_offload_path", "enable_ssd_offload is off")
        return False
    if _size("global_segment_size", given["global_segment_size"]) == 0:
        _warn_once("enable_ssd_offload", "a disk lies behind lent memory, and none is lent")
        return False
    return True


def _rpc_timeout() -> timedelta | None:
    """Mooncake's word for no limit is a negative number."""
    name = "MC_RPC_TIMEOUT_MS"
    if _variable(name).startswith("-"):
        return _LONGEST_TIME
    milliseconds = _count_variable(name)
    return min(timedelta(milliseconds=milliseconds), _LONGEST_TIME) if milliseconds else None


def _lmcache_timeout() -> timedelta | None:
    """Under LMCache's in-process connector, no call may wait out an outage.

    It reuses a put's buffer after 1 s, even if the put has not returned, which would then store
    another chunk's bytes. And its gets hold up every request of the server.
    """
    is_loaded = any(name.endswith(".mooncakestore_connector") for name in list(sys.modules))
    return timedelta(milliseconds=750) if is_loaded else None


def hand_over_time(seconds: float) -> timedelta:
    if not seconds >= 0:
        raise ValueError(f"hand_over_timeout must be 0 or more seconds, not {seconds!r}")
    return timedelta(seconds=min(seconds, _LONGEST_TIME.total_seconds()))


def _hand_over_variable() -> timedelta:
    """The variable of `kvferry node`, with the same default."""
    seconds = _seconds_variable("KVFERRY_HAND_OVER_TIMEOUT")
    return hand_over_time(20 if seconds is None else seconds)


def _metrics_port(given: dict[str, Any]) -> int | None:
    if not _switch("enable_client_http_server", given):
        return None
    port = _text(given.get("client_http_port", 9300))
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise _BadSetting(f"client_http_port must be a port number, not {port!r}")
    return int(port)


def _tenant(name: object) -> str:
    """It is not trimmed, lest two names become one. A file of settings may give a number."""
    if not isinstance(name, str | int | None) or isinstance(name, bool):
        raise _BadSetting(f"tenant_id must be text, not {name!r}")
    return "" if name is None else str(name)


def _switch(name: str, given: dict[str, Any]) -> bool:
    text = _text(given.get(name)).lower()
    if text not in ("", "0", "false", "no", "off", *_ON):
        raise _BadSetting(f"{name} must be true or false, not {given[name]!r}")
    return text in _ON


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _variable(name: str) -> str:
    return _text(os.environ.get(name))


def _size(name: str, value: object) -> int:
    """Every unit is binary, as in Mooncake: `16mb` is 16 MiB."""
    if match := _SIZE.fullmatch(_text(value)):
        number, unit = match.groups(" ")
        size = int(Fraction(number) * 1024 ** " kmgt".index(unit.lower()))
        if size < 1 << 63:
            return size
    raise _BadSetting(f"{name} must be a size such as 4096, 16mb or 1.5gb, not {value!r}")


def _size_variable(name: str) -> int | None:
    text = _variable(name)
    return _size(name, text) if text else None


def _count_variable(name: str) -> int | None:
    text = _variable(name)
    if text and not (text.isdecimal() and 0 < int(text) < 1 << 32):
        raise _BadSetting(f"{name} must be a whole number from 1, not {text!r}")
    return int(text) if text else None


def _timeout_variable(name: str) -> timedelta | None:
    if (seconds := _seconds_variable(name)) is None:
        return None
    if not 0.001 <= seconds <= _LONGEST_TIME.total_seconds():
        raise _BadSetting(f"{name} must be from 1ms to 24h, not {os.environ[name]!r}")
    return timedelta(seconds=seconds)


def _seconds_variable(name: str) -> float | None:
    if not (text := _variable(name)):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise _BadSetting(f"{name} must be a time such as 500ms, 20s or 2m, not {text!r}")
    return float(match[1]) * _SECONDS[match[2].lower()]


def _warn_once(name: str, reason: str) -> None:
    if name not in _warned:
        _warned.add(name)
        _logger.warning("%s has no effect: %s", name, reason)
