"""The command `mooncake_client`."""

import sys

from kvferry_mooncake._commands import client as main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
