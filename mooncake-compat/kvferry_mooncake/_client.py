"""From the flags of `mooncake_client` to those of `kvferry node`."""

import argparse
import ipaddress
import re
import sys
from collections.abc import Sequence

from kvferry.store._settings import default_disk

_OFF = (None, "false", "0")
_WITHOUT_EFFECT = ("threads", "local_buffer_size")
_SWITCHES_WITHOUT_EFFECT = ("start_offload_rpc_server",)
# Mooncake's daemon shares memory with its host whichever of them it is given.
_PROTOCOLS = {"tcp": "local,tcp", "rdma": "auto"}


def node_flags(args: Sequence[str]) -> list[str]:
    """Flags that Mooncake lacks are passed on, and win."""
    parser = argparse.ArgumentParser(
        prog="mooncake_client",
        description="Runs `kvferry node`, whose flags it also takes.",
        allow_abbrev=False,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )

    def flag(name: str, default: str | None, text: str, nargs: str | None = None) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", f"-{name}"])
        const = "true" if nargs else None
        parser.add_argument(*spellings, default=default, help=text, nargs=nargs, const=const)

    flag("host", "127.0.0.1", "the address at which peers reach this node")
    flag("port", "50052", "the port for setup_dummy, on 127.0.0.1 too")
    flag("global_segment_size", "4 GB", "the memory to lend")
    flag("master_server_address", None, "the master, if not 127.0.0.1:50051")
    flag("protocol", "tcp", "tcp or rdma, for peers on other hosts")
    flag("device_names", None, "the RDMA devices, if not all")
    flag("tenant_id", None, "the tenant of those who attach with setup_dummy, if not default")
    flag("enable_offload", None, "use the disk that MOONCAKE_OFFLOAD_* describe", nargs="?")
    flag("enable_http_server", None, "serve /metrics", nargs="?")
    flag("http_port", "9300", "the port for that")
    for name in _WITHOUT_EFFECT:
        flag(name, None, argparse.SUPPRESS)
    for name in _SWITCHES_WITHOUT_EFFECT:
        flag(name, None, argparse.SUPPRESS, nargs="?")
    given, others = parser.parse_known_args(args)

    for name in _WITHOUT_EFFECT + _SWITCHES_WITHOUT_EFFECT:
        if getattr(given, name) not in _OFF:
            print(f"warning: --{name} has no effect in kvferry", file=sys.stderr)
    address = _address(given.host.strip(), given.port)
    flags = {
        "local_server_name": address,
        "listen": address,
        "loopback_port": given.port,
        # Mooncake's units are binary.
        "capacity": re.sub(r"(?i)([kmgt])b?$", r"\1iB", given.global_segment_size.strip()),
        "master": given.master_server_address,
        "protocol": _PROTOCOLS.get(given.protocol.strip().lower(), given.protocol),
        "device_name": given.device_names,
        "tenant": given.tenant_id,
        "metrics_port": None if given.enable_http_server in _OFF else given.http_port,
    }
    if given.enable_offload not in _OFF:
        try:
            disk = default_disk()
        except ValueError as error:
            parser.error(str(error))
        limits = {"disk-capacity": disk.capacity, "disk-objects": disk.max_objects}
        flags["disk-dir"] = disk.folder
        flags |= {name: str(limit) for name, limit in limits.items() if limit is not None}
    return [f"--{name}={value}" for name, value in flags.items() if value] + others


def _address(host: str, port: str) -> str:
    try:
        ip = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host if ":" in host else f"{host}:{port}"
    # Mooncake advertises the wildcard as it is, so there too only its own host gets through.
    if ip.is_unspecified:
        return f"127.0.0.1:{port}"
    return f"[{ip}]:{port}" if ip.version == 6 else f"{ip}:{port}"
