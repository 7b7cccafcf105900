"""The command `transfer_engine_bench`."""

import sys

from kvferry_mooncake._commands import transfer_engine_bench as main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
