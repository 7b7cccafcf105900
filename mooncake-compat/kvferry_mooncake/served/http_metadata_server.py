"""The command `mooncake_http_metadata_server`, and the classes that run it inside a program."""

import sys

from kvferry_mooncake import _metadata_server
from kvferry_mooncake._commands import http_metadata_server as main
from kvferry_mooncake._modules import mooncakes_own

__all__ = ["main"]


def __getattr__(name: str) -> object:
    """Programs reach into Mooncake's classes, so they get those where it is installed."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(mooncakes_own("http_metadata_server") or _metadata_server, name)


if __name__ == "__main__":
    sys.exit(main())
